"""A torch optimizer and its scheduler, as the optimizer actor drives them."""

import contextlib
import copy
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import optim
from torch.utils._pytree import tree_map_only

from actorcomm.arrays import foreign
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument
from actorcomm.optim.learner import Stretch, load_weights
from actorcomm.torch.parameters import Views
from actorcomm.torch.randomness import Dice
from actorcomm.training.extra import refill

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)


class TorchLearner:
    def __init__(self, params: Views, optimizer: Any, scheduler: Any) -> None:
        _check(optimizer, scheduler)
        self._params, self._optimizer, self._scheduler = params, optimizer, scheduler
        self._wants_sparse = isinstance(optimizer, optim.SparseAdam)
        self._updates = 0
        self.threads = torch.get_num_threads()  # Each thread has a setting of its own.

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        tensors = self._params.tensors
        with self._beside_the_model() as device, Dice(self._updates, device).rolling():
            for each in tensors.values():  # What the script has left there is this rank's alone.
                each.grad = None
            for name, gradient in zip(gradients, _scaled(gradients.values(), scale), strict=True):
                tensors[name].grad = self._fit(gradient, tensors[name])
            self._optimizer.step()
            for name in gradients:  # So that a stray optimizer.step() of the user's does nothing.
                tensors[name].grad = None
            self.advance()

    def apply(self, stretches: Sequence[Stretch], scale: float) -> None:
        """A twin of the optimizer takes them for its parameters, with their groups' settings."""
        twin, tensors = copy.copy(self._optimizer), self._params.tensors
        twin.param_groups = [group | {"params": []} for group in self._optimizer.param_groups]
        twin.state = defaultdict(dict)
        pairs = zip(self._optimizer.param_groups, twin.param_groups, strict=True)
        group_of = {id(each): its for group, its in pairs for each in group["params"]}
        with self._beside_the_model():
            gradients = _scaled((each.gradient for each in stretches), scale)
            for (name, weights, _, moments), gradient in zip(stretches, gradients, strict=True):
                shard = foreign.as_tensor(weights)
                shard.grad, twin.state[shard] = gradient.to(shard.dtype), moments
                group_of[id(tensors[name])]["params"].append(shard)
            twin.step()
        self._optimizer._opt_called = True

    def check_elementwise(self) -> None:
        kind = type(self._optimizer)
        if kind not in _ELEMENTWISE and not getattr(kind, "is_elementwise", False):
            raise InvalidArgument(
                f"ZeRO cannot shard {kind.__name__}, which may need a whole parameter to update a "
                f"part. Use one of ours, or {', '.join(each.__name__ for each in _ELEMENTWISE)}; "
                "or, if it treats each value by itself, give its class is_elementwise = True."
            )

    def advance(self) -> None:
        self._updates += 1
        if self._scheduler is not None:
            self._scheduler.step()

    def export(self) -> dict[str, Any]:
        groups, saved = self._groups(), self._optimizer.state_dict()
        others, names = dict(saved["state"]), _numbered(groups, saved)
        moments = {name: others.pop(number) for number, name in names.items() if number in others}
        settings = {
            "groups": groups,
            "optimizer": saved | {"state": others},
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "updates": self._updates,
        }
        return {"params": dict(self._params), "moments": moments, "settings": settings}

    def load(self, state: Mapping[str, Any]) -> None:
        load_weights(self._params, state["params"])
        optimizer, tensors, moments = self._optimizer, self._params.tensors, state["moments"]
        settings = state["settings"] or self.export()["settings"] | {"scheduler": None}
        for names in settings["groups"][len(optimizer.param_groups) :]:  # added on the way
            optimizer.add_param_group({"params": [tensors[name] for name in names]})
        numbered = _numbered(settings["groups"], saved := settings["optimizer"])
        kept = {number: moments[name] for number, name in numbered.items() if name in moments}
        with self._beside_the_model():
            saved = tree_map_only(
                torch.Tensor, torch.clone, saved | {"state": saved["state"] | kept}
            )
            optimizer.load_state_dict(saved)
            self._mend(saved)
        self._updates = settings["updates"]
        optimizer._opt_called = True  # Or a scheduler would warn that it comes first.
        if self._scheduler is not None and settings["scheduler"] is not None:
            refill(self._scheduler, settings["scheduler"])

    def _groups(self) -> list[list[str]]:
        names = {id(each): name for name, each in self._params.tensors.items()}
        groups = self._optimizer.param_groups
        if any(id(each) not in names for group in groups for each in group["params"]):
            raise InvalidArgument("a parameter that is added to the optimizer must be the model's")
        return [[names[id(each)] for each in group["params"]] for group in groups]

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
    def _beside_the_model(self) -> Iterator[Any]:
        """What it queues on a GPU is done when it ends."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        devices = (each.device for each in self._params.tensors.values() if each.is_cuda)
        if (device := next(devices, None)) is None:
            yield None
            return
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            yield device
            torch.cuda.current_stream().synchronize()


def _scaled(gradients: Iterable[Array], scale: float) -> list[Any]:
    tensors = [*map(foreign.as_tensor, gradients)]
    if scale != 1 and tensors:
        torch._foreach_mul_(tensors, scale)
    return tensors


def _numbered(groups: list[list[str]], saved: Mapping[str, Any]) -> dict[int, str]:
    """The parameters' names, by the numbers that a `state_dict` gives them."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    return dict(zip(numbers, itertools.chain(*groups), strict=True))


def _check(optimizer: Any, scheduler: Any) -> None:
    if not isinstance(optimizer, optim.Optimizer):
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
    if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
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
