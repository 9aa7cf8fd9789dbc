"""Local SGD and federated averaging for a torch module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from actorcomm.errors import InvalidArgument
from actorcomm.torch.data import Loading
from actorcomm.torch.parameters import Views, view_of
from actorcomm.torch.replica import ModuleReplica
from actorcomm.torch.timing import check_timing
from actorcomm.torch.trainer import check_loss
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script
from actorcomm.training.sites.engine import OPTIONS, Sites
from actorcomm.training.sites.methods import BaseFederatedAveraging, BaseLocalSGD
from actorcomm.training.sites.round import BaseRound


class Round(BaseRound[Any]):
    """One round. Looping over it yields this site's batches, and averages the models at the end.
    Its batches are collated, and on the model's device. From each one until its `backward`, the
    global random generators have its seed."""

    _call = "round.backward()"

    def backward(self, loss: Any, weight: float | None = None) -> None:
        """Give the current batch's mean loss, exactly once.

        `weight` is what the batch adds to this site's weight: by default, its samples.
        """
        work, trained, gradients = self._work, self._work.gradients.params, {}
        assert isinstance(trained, Views)
        assert isinstance(work.replica, ModuleReplica)
        weight = work.check_weight(weight, self._call)
        if weight:
            check_loss(loss)
            work.replica.before_backward(loss)
            loss.backward()
        for name, each in trained.tensors.items():
            if each.grad is not None:
                is_dense = each.grad.layout is torch.strided
                gradients[name] = view_of(each.grad if is_dense else each.grad.to_dense(), name)
                each.grad = None
        work.end_batch(gradients, loss.item() if weight else 0.0, weight)


class _SiteReplica(ModuleReplica):
    def export_rest(self) -> dict[str, Any]:
        """Without buffers: the common ones travel apart, and the others are a site's own."""
        rest, common = super().export_rest(), set(self.buffers.names)
        state = {n: each for n, each in rest["state"].items() if n not in common}
        return rest | {"state": state, "transient": {}}


class _OnModule(Sites):
    _known_options = (*OPTIONS, "time_layers")

    def rounds(
        self,
        dataset: Any,
        *,
        max_rounds: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
    ) -> Script[Round]:
        """The rounds over this site's own data set, for `for` or `async for`.

        `max_rounds` counts from the start of training, so a later call goes on from here.
        """
        assert isinstance(self._replica, ModuleReplica)
        loading = Loading(dataset, collate_fn, num_workers, self._replica.device)
        has_batches = not loading.is_indexed or self._has_batches(len(dataset), drop_last)
        source = loading.open(self._sampling(drop_last)) if has_batches else None
        return self._rounds(Round, source, max_rounds)

    def _take_own_options(self, model: Any, options: Mapping[str, Any]) -> None:
        assert isinstance(self._replica, ModuleReplica)
        check_timing(model, time_layers := options.get("time_layers", False))
        self._replica.layer_stopwatch = self._stepper.stopwatch if time_layers else None

    def _make_replica(self, model: Any, optimizer: Any, scheduler: Any) -> Replica:
        if isinstance(model, dict):
            raise InvalidArgument(
                "this one trains a torch module. For a dict of arrays, use "
                f"actorcomm.{type(self).__name__}"
            )
        return _SiteReplica(model, optimizer, scheduler, "fp32", False)


class LocalSGD(_OnModule, BaseLocalSGD):
    """Trains a torch module in place, by local SGD or DiLoCo."""


class FederatedAveraging(_OnModule, BaseFederatedAveraging):
    """Trains a torch module in place, on data that stays at its sites."""
