"""Data-parallel training of a dict of arrays."""

import dataclasses
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from actorcomm.arrays import values
from actorcomm.arrays.dtypes import Array
from actorcomm.comm import reductions
from actorcomm.comm.operation import Operation
from actorcomm.compression.attempt import Tensor
from actorcomm.compression.codec import Codec
from actorcomm.compression.keys import Slot
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument, MembershipChanged, require_count, require_number
from actorcomm.optim.actor import Export, Import, Register, Update
from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Cursor, End, Sampling, deal, redeal
from actorcomm.training.extra import refill
from actorcomm.training.gradients import GradientSum
from actorcomm.training.params import check_params
from actorcomm.training.script import Script, Waits, outcome
from actorcomm.training.step import Step

_CATCHING_UP = (
    "this replacement is passing through calls of steps() that the others have finished. Make one "
    "call of steps(), and put collectives inside its loop, as under `if step.ends_epoch`."
)


class ArrayTrainer:
    """Trains `params`, a dict of numpy or CuPy arrays, in place. Failures do not change the result.

    Each step covers `global_batch` samples, whatever the number of ranks, in pieces of at most
    `micro_batch`. All ranks start from the first member's weights. A replacement gets a peer's
    weights, optimizer, place in the data, and `extra`, which is a dict of the user's own.
    """

    def __init__(
        self,
        comm: Communicator,
        params: Mapping[str, Array],
        optimizer: Rule,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        codec: Codec | str | None = None,
        clip_norm: float | None = None,
        extra: dict[Any, Any] | None = None,
    ) -> None:
        if not isinstance(comm, Communicator) or comm._channel.group.ranks:
            raise InvalidArgument(
                "comm must come from `with actorcomm.connect() as comm`, and not be a group"
            )
        if not isinstance(optimizer, Rule):
            raise InvalidArgument(
                f"optimizer must be one such as actorcomm.optim.AdamW(lr=1e-3); got {optimizer!r}"
            )
        if extra is not None and not isinstance(extra, dict):
            raise InvalidArgument(f"extra must be a dict; got {type(extra).__name__}")
        self.optimizer = optimizer
        self.extra = {} if extra is None else extra
        self._comm, self._params = comm, check_params(params)
        self._global_batch = require_count("global_batch", global_batch, 1)
        self._micro_batch = (
            None if micro_batch is None else require_count("micro_batch", micro_batch, 1)
        )
        self._shuffle, self._seed = bool(shuffle), require_count("seed", seed, 0)
        self._codec = None if codec is None else as_codec(codec)
        self._clip_norm = (
            None if clip_norm is None else require_number("clip_norm", clip_norm, 0, above=True)
        )
        self._model = next(comm._model_numbers)
        self._sums = GradientSum(self._params, comm.shared_empty)
        self._cursor, self._updates = Cursor(), 0
        self._synced_at: str | None = None  # the door of a sync that no step has followed yet
        self._unfinished: Step | None = None
        self._peers_end: End | None = None  # of a later call of steps(), which the peers are in
        self._slots = {name: Slot(name) for name in self._params}
        self._registration = self._ask(Register(self._model, self._params)).wait()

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
        n_samples = require_count("n_samples", n_samples, 1)
        sampling = Sampling(
            n_samples, self._global_batch, self._shuffle, self._seed, bool(drop_last)
        )
        if not sampling.epoch_length:
            raise InvalidArgument(
                f"drop_last leaves no step: {n_samples} samples are fewer than global_batch"
            )
        if epochs is None and max_steps is None:
            epochs = 1
        end = End(
            np.inf if epochs is None else require_count("epochs", epochs, 0),
            np.inf if max_steps is None else require_count("max_steps", max_steps, 0),
        )
        if self._cursor.step and not self._comm.joined_late and end.is_reached(self._cursor):
            warnings.warn(
                f"there are no steps left after {self._cursor.step} steps and {self._cursor.epoch} "
                "epochs: epochs and max_steps count from the start of training",
                stacklevel=2,
            )
        return Script(self._steps(sampling, end), self._check_committed)

    def _check_committed(self) -> None:
        if self._unfinished is not None:
            raise InvalidArgument(
                f"step {self._unfinished.index} has not committed. Run `for indices in step` "
                "to its end before going on to the next step."
            )

    def _steps(self, sampling: Sampling, end: End) -> Iterator[Step | Operation[Any]]:
        door, custody = self._door(sampling), self._comm._custody
        order, order_epoch = np.empty(0, int), -1
        while True:
            if self._synced_at != door:
                yield from self._sync(door, end)
            if self._cursor.position >= sampling.epoch_length:  # The data has shrunk.
                self._cursor = Cursor(self._cursor.step, self._cursor.epoch + 1, 0)
            if end == self._peers_end or not end.is_reached(self._cursor):
                self._peers_end = None
            custody.out_of_step = None if self._peers_end is None else _CATCHING_UP
            if end.is_reached(self._cursor):
                return
            cursor = self._cursor
            if order_epoch != cursor.epoch:
                order, order_epoch = sampling.order(cursor.epoch), cursor.epoch
            ends_epoch = sampling.after(cursor).epoch > cursor.epoch
            script = partial(self._run_step, sampling, order)
            self._unfinished = Step(cursor.step, cursor.epoch, ends_epoch, self._sums, script)
            self._synced_at = None
            yield self._unfinished

    def _door(self, sampling: Sampling) -> str:
        """The name of this trainer's syncs. Ranks that differ in anything here get a Mismatch."""
        layout = [(name, w.dtype.name, w.shape) for name, w in self._params.items()]
        settings = {
            "n_samples": sampling.n_samples,
            "global_batch": sampling.global_batch,
            "micro_batch": self._micro_batch,
            "shuffle": sampling.shuffle,
            "seed": sampling.seed,
            "drop_last": sampling.drop_last,
            "clip_norm": self._clip_norm,
            "optimizer": type(self.optimizer).__name__,
            "params": f"#{hashlib.sha256(repr(layout).encode()).hexdigest()[:8]}",
        }
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"a step of trainer {self._model} ({listed})"

    def _sync(self, door: str, end: End) -> Waits[None]:
        if self._cursor.position == 0 and self._cursor.step:
            values.outline_of(self.extra, "extra")  # It should fail now, and not in a recovery.
        state = yield from outcome(
            self._comm._custody.sync(
                door, partial(self._export, end), None, None, step=self._cursor.step
            )
        )
        if state is not None:
            yield from outcome(self._ask(Import(self._model, state["model"])))
            self._cursor, self._updates = Cursor(*state["cursor"]), state["model"]["updates"]
            self._peers_end = End(*state["end"]) if self._comm.joined_late else None
            vars(self.optimizer).update(state["settings"])
            refill(self.extra, state["extra"])
        self._synced_at = door

    def _export(self, end: End) -> dict[str, Any]:
        return {
            "model": self._ask(Export(self._model)).wait(),
            "settings": dataclasses.asdict(self.optimizer),
            "cursor": self._cursor,
            "end": end,
            "extra": self.extra,
        }

    def _run_step(
        self, sampling: Sampling, order: Array, step: Step
    ) -> Iterator[Array | Operation[Any]]:
        comm, sums = self._comm, self._sums
        shares = deal(sampling.batch(self._cursor), self._micro_batch, comm.members)
        sums.reset()
        computed = 0
        while True:
            for piece in shares[comm.rank][computed:]:
                yield step._offer(order[piece.start : piece.stop].copy())
                computed += 1
            survivors = [rank for rank in shares if rank in comm.members]
            if len(survivors) < len(shares):
                shares = redeal(shares, self._micro_batch, survivors)
                continue
            try:
                loss, scale, contributors = yield from self._reduce()
                break
            except MembershipChanged:
                # This rank's sums are untouched. Without state, a sync admits nobody.
                door = "a trainer's recovery"
                yield from outcome(comm._custody.sync(door, None, None, None, ends_step=False))
        if scale:  # A step in which nothing has any weight has no gradient.
            self.optimizer.check()
            self._updates += 1
            update = Update(
                self._model, self._updates, sums.by_name, scale, self._clip_norm, self.optimizer
            )
            step.grad_norm = yield from outcome(self._ask(update))
        step.loss, step.contributors = loss, contributors
        self._cursor, self._unfinished = sampling.after(self._cursor), None

    def _reduce(self) -> Waits[tuple[float, float, tuple[int, ...]]]:
        """Sum over the ranks. Returns the loss, the factor that makes the sums means, and who."""
        channel, sums = self._comm._channel, self._sums
        sums.seal()
        tally = np.array([sums.loss, sums.weight])
        tallying = reductions.all_reduce(channel, tally, "sum", tally, strict=True)
        yield from outcome(tallying)
        loss, weight = tally.tolist()
        if not weight:
            return np.nan, 0.0, tallying.contributors
        if self._codec is None:
            scale = 1 / weight
            reduction = reductions.all_reduce(channel, sums.flat, "sum", sums.flat, strict=True)
        else:
            # Scaled before encoding, so that residuals mean the same in a short step.
            tensors = [Tensor(total, self._slots[name]) for name, total in sums.by_name.items()]
            pending = self._comm._compressed.sum_in_place(self._codec, tensors, 1 / weight)
            scale, reduction = 1.0, channel.submit(pending)
        yield from outcome(reduction)
        return loss / weight, scale, reduction.contributors

    def _ask(self, message: object) -> Operation[Any]:
        return self._comm._tree.ask("optimizer", message)
