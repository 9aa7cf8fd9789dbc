"""Local SGD and federated averaging for a dict of arrays."""

from collections.abc import Mapping
from typing import Any

from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.training.params import ArrayReplica, check_gradients
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script
from actorcomm.training.sites.engine import Sites
from actorcomm.training.sites.methods import BaseFederatedAveraging, BaseLocalSGD
from actorcomm.training.sites.round import BaseRound
from actorcomm.training.sources import Indices
from actorcomm.training.trainer import as_number


class Round(BaseRound[Array]):
    """One round. Looping over it yields this site's batches, and averages the models at the end.
    Its batches are arrays of indices into this site's own samples."""

    _call = "round.add()"

    def add(self, gradients: Mapping[str, Array], loss: Any, weight: float | None = None) -> None:
        """Give the current batch's mean gradients and mean loss, exactly once.

        `weight` is what the batch adds to this site's weight: by default, its samples.
        """
        work = self._work
        weight, number = work.check_weight(weight, self._call), as_number(loss)
        work.end_batch(check_gradients(gradients, work.gradients.params), number, weight)


class _OnArrays(Sites):
    def rounds(self, n_samples: int, *, max_rounds: int, drop_last: bool = False) -> Script[Round]:
        """The rounds over this site's samples 0 to `n_samples` - 1, for `for` or `async for`.

        `max_rounds` counts from the start of training, so a later call goes on from here.
        """
        count = require_count("n_samples", n_samples, 0)
        has_batches = self._has_batches(count, drop_last)
        source = Indices(self._sampling(drop_last), count) if has_batches else None
        return self._rounds(Round, source, max_rounds)

    def _make_replica(self, model: Any, optimizer: Any, scheduler: Any) -> Replica:
        if hasattr(model, "named_parameters"):
            raise InvalidArgument(
                "this one trains a dict of arrays. For a torch module, use "
                f"`from actorcomm.torch import {type(self).__name__}`"
            )
        return ArrayReplica(model, optimizer, scheduler)


class LocalSGD(_OnArrays, BaseLocalSGD):
    """Trains a dict of numpy or CuPy arrays in place, by local SGD or DiLoCo."""


class FederatedAveraging(_OnArrays, BaseFederatedAveraging):
    """Trains a dict of numpy or CuPy arrays in place, on data that stays at its sites."""
