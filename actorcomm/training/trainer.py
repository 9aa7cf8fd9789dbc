"""Data-parallel training of a dict of arrays."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.optim.learner import Schedule
from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.engine import check_comm
from actorcomm.training.loop import BaseTrainer
from actorcomm.training.options import Options, TrainerOptions
from actorcomm.training.params import ArrayReplica, check_gradients
from actorcomm.training.script import Script
from actorcomm.training.sharded.zero import Zero
from actorcomm.training.sources import Indices, Sampling
from actorcomm.training.step import BaseStep
from actorcomm.training.streams import hold


class Step(BaseStep[Array]):
    """One training step. Looping over it yields this rank's micro-batches, and more if a peer dies,
    and commits at the end. Its micro-batches are arrays of sample indices."""

    _call = "step.add()"

    def add(self, gradients: Mapping[str, Array], loss: Any, weight: float | None = None) -> None:
        """Give the current micro-batch's mean gradients and mean loss, exactly once.

        `weight` is how many things the means are over: by default, its samples. The gradients are
        those of `loss_scale * loss`.
        """
        share = self._share
        weight, number = share.check_weight(weight, self._call), as_number(loss)
        checked = check_gradients(gradients, share.replica.trained())
        share.begin(weight)
        for name, gradient in checked.items() if weight else ():
            share.add(name, gradient)
        if any(checked[name] is not gradients[name] for name in checked):
            hold(checked)
        share.end(number, weight)


class ArrayTrainer(BaseTrainer):
    """Trains `params`, a dict of numpy or CuPy arrays, in place. Failures do not change the result.

    Each step covers `global_batch` samples, whatever the number of ranks. All ranks start from the
    first member's weights. A replacement gets a peer's weights, optimizer, place in the data, and
    `extra`, which is a dict of the user's own. `scheduler` gives the learning rate after a number
    of updates.

    The other options are micro_batch, shuffle, seed, codec, clip_norm, precision, loss_scale,
    reproducible, balance, tune, bucket_bytes, zero_stage, replicas, offload, pool_bytes,
    release_above, checkpoint_dir, checkpoint_every, checkpoint_seconds, checkpoint_keep, log and
    log_every.
    """

    def __init__(
        self,
        comm: Communicator,
        params: Mapping[str, Array],
        optimizer: Rule,
        *,
        global_batch: int,
        scheduler: Schedule | None = None,
        extra: dict[Any, Any] | None = None,
        **options: Unpack[TrainerOptions],
    ) -> None:
        check_comm(comm)
        checked = Options.of({**options, "global_batch": global_batch})
        if checked.zero_stage == 3:
            raise InvalidArgument(
                "an ArrayTrainer's parameters are your own arrays, which it cannot shard; "
                "use zero_stage=2, or the torch Trainer"
            )
        replica = ArrayReplica(params, optimizer, scheduler)
        scheme = Zero(comm, replica, replica.learner, checked) if checked.zero_stage else None
        super().__init__(comm, replica, checked, extra, scheme)

    def steps(
        self,
        n_samples: int,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        drop_last: bool = False,
    ) -> Script[Step]:
        """The steps over samples 0 to `n_samples` - 1, for `for` or `async for`.

        They end after `epochs` or `max_steps`, whichever comes first, or one epoch if neither is
        given. Both count from the start of training, so a later call goes on from here.
        """
        source = Indices(self._sampling(drop_last), require_count("n_samples", n_samples, 1))
        return self._script(Step, source, epochs, max_steps)

    def evaluate(
        self, n_samples: int, measure: Callable[[Array], Any], *, batch_size: int | None = None
    ) -> Any:
        """The sum of `measure(indices)` over batches that hold each sample once, whatever dies.

        It may return numbers, arrays, and dicts, lists or tuples of them. All ranks call this.
        """
        count = require_count("n_samples", n_samples, 1)
        source = Indices(Sampling(count, False, self._options.seed, False), count)
        return self._evaluate(lambda _: source, measure, batch_size)


def as_number(loss: Any) -> float:
    if foreign.is_cupys(loss):
        loss = sides.convert(as_array(loss, "loss"), gpu=False)
    try:
        return float(loss)
    except (TypeError, ValueError):
        raise InvalidArgument(f"loss must be one number; got {loss!r}") from None
