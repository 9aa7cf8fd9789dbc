"""Data-parallel training of a torch module, in the user's own loop."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, Unpack

import torch

from actorcomm.errors import InvalidArgument, require_count
from actorcomm.rank.communicator import Communicator
from actorcomm.torch import recompute as recomputing
from actorcomm.torch import sharding
from actorcomm.torch.data import Loading
from actorcomm.torch.replica import ModuleReplica
from actorcomm.torch.timing import check_timing
from actorcomm.training.engine import check_comm
from actorcomm.training.loop import BaseTrainer
from actorcomm.training.options import Options, TrainerOptions
from actorcomm.training.script import Script
from actorcomm.training.sources import Sampling, Source
from actorcomm.training.step import BaseStep

STREAM_WINDOW = 16  # batches for each rank, which an evaluation of an iterable data set holds


class Step(BaseStep[Any]):
    """One training step. Looping over it yields this rank's micro-batches, and more if a peer dies,
    and commits at the end. Its micro-batches are collated, and on the model's device. From each one
    until its `backward`, the global random generators have its seed, and `precision` has autocast
    on."""

    _call = "step.backward()"

    def backward(self, loss: Any, weight: float | None = None) -> None:
        """Give the current micro-batch's mean loss, exactly once.

        `weight` is how many things it is the mean over: by default, the samples.
        """
        share, replica = self._share, self._share.replica
        assert isinstance(replica, ModuleReplica)
        weight = share.check_weight(weight, self._call)
        if weight or share.sink.weighs_loss:
            check_loss(loss)
        replica.backward(loss, weight, share)
        share.end(loss.item() if weight else 0.0, weight)

    def __iter__(self) -> Iterator[Any]:
        return _Loop(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Loop(self)


def check_loss(loss: Any) -> None:
    if not (torch.is_tensor(loss) and loss.numel() == 1 and loss.requires_grad):
        got = repr(loss)
        if torch.is_tensor(loss):
            got = f"the shape {tuple(loss.shape)}, with requires_grad={loss.requires_grad}"
        raise InvalidArgument(
            "loss must be a tensor of one number that requires a gradient, such as the mean "
            f"over the micro-batch; got {got}"
        )


class _Loop:
    """A `break` or an exception drops it, and must not leave autocast on."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._step)

    async def __anext__(self) -> Any:
        return await anext(self._step)

    def __del__(self) -> None:
        self._step._share.leave()


class Trainer(BaseTrainer):
    """Trains `model` in place. Failures do not change the result.

    Each step covers `global_batch` samples, whatever the number of ranks. All ranks start from the
    first member's model. A replacement gets a peer's model, optimizer, scheduler, place in the
    data, and `extra`, which is a dict of the user's own.

    `optimizer` is one of torch's, with a torch `scheduler`, or one of ours, with a function from
    the number of updates to the learning rate. `recompute` names the modules whose activations are
    computed again in backward. `threads` sets torch's, which `reproducible` otherwise sets to 1.
    `mesh` is the one over which the model is spread. `init` fills one that is on the meta device.
    `time_layers` adds each layer's times to `stats()`.

    The other options are micro_batch, shuffle, seed, codec, clip_norm, precision, loss_scale,
    reproducible, balance, tune, bucket_bytes, zero_stage, replicas, offload, pool_bytes,
    release_above, checkpoint_dir, checkpoint_every, checkpoint_seconds, checkpoint_keep, log and
    log_every.
    """

    _replica: ModuleReplica
    _source: tuple[object, Source] | None = None  # A later call goes on with an open stream.

    def __init__(
        self,
        comm: Communicator,
        model: Any,
        optimizer: Any,
        *,
        global_batch: int,
        scheduler: Any = None,
        extra: dict[Any, Any] | None = None,
        recompute: Any = False,
        threads: int | None = None,
        mesh: Any = None,
        init: Any = None,
        time_layers: bool = False,
        **options: Unpack[TrainerOptions],
    ) -> None:
        check_comm(comm)
        checked = Options.of({**options, "global_batch": global_batch})
        count = None if threads is None else require_count("threads", threads, 1)
        check_timing(model, time_layers)
        first_values = sharding.give_values(comm, model, init, checked)
        replica = ModuleReplica(
            model, optimizer, scheduler, checked.precision, checked.reproducible
        )
        scheme = sharding.choose_scheme(comm, replica, checked, mesh, first_values)
        recomputing.recompute(replica.module, recompute)  # Its second forward gathers too.
        if count or checked.reproducible:  # A node gives its ranks more, the fewer they are.
            torch.set_num_threads(count or 1)
        super().__init__(comm, replica, checked, extra, scheme)
        replica.layer_stopwatch = self._stepper.stopwatch if time_layers else None

    def steps(
        self,
        dataset: Any,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
    ) -> Script[Step]:
        """The steps over a data set that every rank has whole, for `for` or `async for`.

        They end after `epochs` or `max_steps`, whichever comes first, or one epoch if neither is
        given. Both count from the start of training, so a later call goes on from here.
        """
        loading = Loading(dataset, collate_fn, num_workers, self._replica.device)
        how = id(dataset), collate_fn, num_workers, bool(drop_last)
        if loading.is_indexed or self._source is None or self._source[0] != how:
            self._source = how, loading.open(self._sampling(drop_last))
        return self._script(Step, self._source[1], epochs, max_steps)

    def evaluate(
        self,
        dataset: Any,
        measure: Callable[..., Any],
        *,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> Any:
        """The sum of `measure(batch)` over batches that hold each sample once, whatever dies.

        A function of several parameters gets the batch's parts, as in `measure(x, y)`. It may
        return numbers, tensors, and dicts, lists or tuples of them. The model is in eval mode
        meanwhile, and there are no gradients. All ranks call this.
        """
        loading = Loading(dataset, collate_fn, num_workers, self._replica.device)

        def open_source(size: int) -> Source:
            window = len(dataset) if loading.is_indexed else size * self._comm.size * STREAM_WINDOW
            return loading.open(Sampling(window, False, self._options.seed, False))

        return self._evaluate(open_source, _taking_batches(measure), batch_size)


def _taking_batches(measure: Callable[..., Any]) -> Callable[[Any], Any]:
    try:
        inspect.signature(measure).bind(None)
    except TypeError:
        if not callable(measure):
            raise InvalidArgument(f"measure must be a function; got {measure!r}") from None
        return lambda batch: measure(**batch) if hasattr(batch, "keys") else measure(*batch)
    except ValueError:  # A built-in one has no signature.
        pass
    return measure
