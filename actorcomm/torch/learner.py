"""A torch optimizer and its scheduler, as the optimizer actor drives them."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from actorcomm.arrays import foreign
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument
from actorcomm.optim.learner import load_weights
from actorcomm.torch.parameters import Views
from actorcomm.training.extra import refill


class TorchLearner:
    def __init__(self, params: Views, optimizer: Any, scheduler: Any) -> None:
        _check(optimizer, scheduler)
        self._params, self._optimizer, self._scheduler = params, optimizer, scheduler
        self._wants_sparse = isinstance(optimizer, torch.optim.SparseAdam)
        self.threads = torch.get_num_threads()  # Each thread has a setting of its own.

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        tensors = self._params.tensors
        with self._beside_the_model():
            given = [*map(foreign.as_tensor, gradients.values())]
            if scale != 1 and given:
                torch._foreach_mul_(given, scale)
            for name, gradient in zip(gradients, given, strict=True):
                tensors[name].grad = self._fit(gradient, tensors[name])
            self._optimizer.step()
            for name in gradients:  # So that a stray optimizer.step() of the user's does nothing.
                tensors[name].grad = None
            if self._scheduler is not None:
                self._scheduler.step()

    def export(self) -> dict[str, Any]:
        names = {id(each): name for name, each in self._params.tensors.items()}
        groups = self._optimizer.param_groups
        if any(id(each) not in names for group in groups for each in group["params"]):
            raise InvalidArgument("a parameter that is added to the optimizer must be the model's")
        return {
            "params": dict(self._params),
            "groups": [[names[id(each)] for each in group["params"]] for group in groups],
            "optimizer": self._optimizer.state_dict(),
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        load_weights(self._params, state["params"])
        optimizer, tensors = self._optimizer, self._params.tensors
        for names in state["groups"][len(optimizer.param_groups) :]:  # added as training went on
            optimizer.add_param_group({"params": [tensors[name] for name in names]})
        with self._beside_the_model():
            saved = tree_map_only(torch.Tensor, torch.clone, state["optimizer"])
            optimizer.load_state_dict(saved)
            self._mend(saved)
        if self._scheduler is not None and state["scheduler"] is not None:
            refill(self._scheduler, state["scheduler"])

    def _mend(self, saved: Mapping[str, Any]) -> None:
        """torch casts the state to its parameter's type, so that replicas would drift apart. And
        it arrives in C order, where a fused optimizer takes it for laid out as the parameter is."""
        for group, its in zip(self._optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], its["params"], strict=True):
                for key, value in saved["state"].get(number, {}).items():
                    kept = self._optimizer.state[parameter]
                    if not torch.is_tensor(value):
                        continue
                    if value.shape == parameter.shape and not parameter.is_contiguous():
                        kept[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    elif kept[key].dtype != value.dtype:
                        kept[key] = value.to(kept[key].device)

    def _fit(self, gradient: Any, parameter: Any) -> Any:
        if parameter.is_complex():  # It may lie at an odd place in the flat buffer.
            gradient = torch.view_as_complex(gradient.clone())
        if gradient.dtype != parameter.dtype or not parameter.is_contiguous():
            gradient = torch.empty_like(parameter).copy_(gradient)
        return gradient.to_sparse(1) if self._wants_sparse else gradient

    @contextlib.contextmanager
    def _beside_the_model(self) -> Iterator[None]:
        """What it queues on a GPU is done when it ends."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        devices = (each.device for each in self._params.tensors.values() if each.is_cuda)
        if (device := next(devices, None)) is None:
            yield
            return
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            yield
            torch.cuda.current_stream().synchronize()


def _check(optimizer: Any, scheduler: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidArgument(
            "optimizer must be one of torch.optim's, or one of ours such as "
            f"actorcomm.optim.AdamW(lr=1e-3); got {optimizer!r}"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InvalidArgument(
            f"{type(optimizer).__name__} computes the loss again in each update, and a step has "
            "one gradient. Choose an optimizer that needs no closure."
        )
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise InvalidArgument(
            "ReduceLROnPlateau needs a metric, so call its step() yourself, alike on all ranks, "
            "and pass it as extra={'plateau': scheduler}, which hands it over and saves it"
        )
    is_one = all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict"))
    is_its = getattr(scheduler, "optimizer", optimizer) is optimizer
    if scheduler is not None and not (is_one and is_its):
        raise InvalidArgument(
            "with a torch optimizer, scheduler must be a torch scheduler of that optimizer, such "
            f"as LambdaLR(optimizer, function); got {scheduler!r}"
        )
