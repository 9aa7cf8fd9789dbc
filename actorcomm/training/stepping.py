"""Takes a step from its first micro-batch to its commit.

Its last collective is the commit. Until that, a rank changes nothing but its own sums, so after a
death the survivors add the dead rank's pieces to theirs, and reduce again.
"""

import logging
import math
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.compression.codec import Codec
from actorcomm.optim.actor import Register, Update
from actorcomm.optim.scaling import Scale
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Shares
from actorcomm.training.feedback import Feedback
from actorcomm.training.flight import Flight
from actorcomm.training.gradients import FIXED_RANGE, GradientSum
from actorcomm.training.memory import Watch
from actorcomm.training.options import Options
from actorcomm.training.pacing import Pacer
from actorcomm.training.recovery import cover
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.share import Share
from actorcomm.training.sources import Cursor, Source, Span
from actorcomm.training.step import BaseStep
from actorcomm.training.tally import Tally

log = logging.getLogger("actorcomm")


class _Reduced(NamedTuple):
    shares: Shares
    tally: Tally
    buffers: Array


class Stepper:
    """It holds what goes on from one step to the next, but for the model."""

    def __init__(self, comm: Communicator, replica: Replica, options: Options) -> None:
        self._comm, self._replica, self._options = comm, replica, options
        self.model = next(comm._model_numbers)
        self.cursor = Cursor()
        self.scale = Scale(1.0 if options.loss_scale is None else float(options.loss_scale.initial))
        self.feedback, self.pacer = Feedback(), Pacer(comm, options, replica.smallest_batch)
        self.unfinished: int | None = None  # a step that has begun, and not committed
        self.sums = self._new_sums()
        self._updates = 0
        self._watch = Watch(comm._engine.pool, options.release_above)
        if options.pool_bytes is not None:
            comm._engine.pool.limit_to(options.pool_bytes)
        self._registration = self.ask(Register(self.model, replica.learner)).wait()

    def ask(self, message: object) -> Any:
        return self._comm._tree.ask("optimizer", message)

    def begin(self, kind: type[BaseStep[Any]], source: Source, span: Span) -> BaseStep[Any]:
        comm, replica, cursor = self._comm, self._replica, self.cursor
        self._watch.look(self.sums.on_gpu)
        replica.begin_step()
        if replica.trained() is not self.sums.params:
            self.sums = self._new_sums()
        dealer, members, limit = self.pacer.dealer(cursor.step), comm.members, self.pacer.limit
        share = Share(
            replica, self.sums, source, self.pacer, dealer, cursor, span, self.scale.value
        )

        def own(batch: range) -> list[range]:
            pieces = dealer.deal(batch, members)[comm.rank]
            return [part for piece in pieces for part in dealer.cut(piece, limit)]

        source.expect(cursor, own)
        self.unfinished = cursor.step
        return kind(share, partial(self._run, share))

    def _new_sums(self) -> GradientSum:
        trained, is_exact = self._replica.trained(), self._options.reproducible
        return GradientSum(trained, self._comm.shared_empty, is_exact)

    def _run(self, share: Share, step: BaseStep[Any]) -> Iterator[Any]:
        began, codec = this_thread.platform.now(), self.feedback.codec_for(self.pacer.codec)
        attempt = partial(self._attempt, share, codec)
        reduced = yield from cover(self._comm, share.dealer, share.span.positions, attempt)
        shares, tally, buffers = reduced
        step.loss, step.skipped = tally.loss, True
        step.shares = {rank: sum(map(len, pieces)) for rank, pieces in shares.items()}
        if weight := tally.weight:  # A step in which nothing has any weight has no gradient.
            scale = len(share.span.positions) / weight if codec is None else 1.0
            step.grad_norm, step.skipped = yield from self._update(tally, scale)
            share.flight.commit_residuals(set(tally.used), step.skipped)
        if not step.skipped:
            self._replica.buffers.commit(tally.moved, buffers)
        self.pacer.record(step.index, shares, tally)
        self.pacer.last_step_s = this_thread.platform.now() - began
        self.cursor, self.unfinished = self.cursor.after(share.span), None

    def _attempt(
        self, share: Share, codec: Codec | None, shares: Shares
    ) -> Generator[Any, None, _Reduced | None]:
        sums, buffers, span = self.sums, self._replica.buffers, share.span
        buckets = sums.buckets(self.pacer.bucket_bytes)
        share.flight = flight = Flight(self._comm, sums, buckets, codec, self.feedback)
        yield from share.compute(shares[self._comm.rank])
        tally = Tally(shares, list(sums.params), buffers.names)
        for piece, row in share.rows.items():
            tally.enter_piece(piece, row)
        tally.enter_names(sums.used, buffers.moved())
        tally.enter_flags(flight.is_stale, sums.has_spilled(), self.pacer.last_step_s)
        size = f"{len(span.positions)} samples{', the last' * span.ends_epoch}"
        flight.sum(tally.array, f"the end of a step ({size}; {share.source.description})")
        # A sync of the user's, inside the step, may have acknowledged a loss.
        if (yield from flight.land()) != {tuple(shares)} or tally.is_stale:
            return None
        changes = buffers.pack(tally.moved)
        if tally.moved:
            flight.sum(changes, "a step's changes to the model's buffers")
            yield from flight.land()
        return _Reduced(shares, tally, changes)

    def _update(self, tally: Tally, scale: float) -> Waits[tuple[float, bool]]:
        """Returns the gradient's norm, and whether the step is skipped."""
        options, norm = self._options, math.inf
        skips_overflow = options.loss_scale is not None or options.reproducible
        if not tally.has_spilled:
            self._replica.check()
            self.sums.settle()
            self._updates += 1
            gradients = {name: self.sums.total_by_name[name] for name in tally.used}
            how = scale, options.clip_norm, skips_overflow
            norm = yield from outcome(self.ask(Update(self.model, self._updates, gradients, *how)))
        is_skipped, why = skips_overflow and not math.isfinite(norm), "a gradient is not finite"
        if tally.has_spilled:
            why += f", or beyond the {FIXED_RANGE:g} for each sample that reproducible=True can sum"
        if options.loss_scale is not None:
            self.scale = options.loss_scale._after(self.scale, is_skipped)
            why += f"; the loss scale is now {self.scale.value:g}"
        if is_skipped and self._comm.rank == self._comm.leader:
            log.warning("step %d is skipped, since %s", self.cursor.step, why)
        return norm, is_skipped
