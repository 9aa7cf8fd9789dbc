"""Takes a step from its first micro-batch to its commit.

Its last collective is the commit. Until that, a rank changes nothing but its own sums, so after a
death the survivors add the dead rank's pieces to theirs, and reduce again.
"""

import logging
import math
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.compression.codec import Codec
from actorcomm.errors import describe_reason
from actorcomm.optim.actor import Export, Import, Register, Update
from actorcomm.optim.learner import Learner
from actorcomm.optim.scaling import Scale
from actorcomm.rank.communicator import Communicator
from actorcomm.telemetry.stopwatch import Stopwatch
from actorcomm.training.batches import Dealer, Shares
from actorcomm.training.checkpoints import Keeper, OwnShards, Saved
from actorcomm.training.evaluation import Evaluation
from actorcomm.training.feedback import Feedback
from actorcomm.training.flight import Flight
from actorcomm.training.gradients import FIXED_RANGE, GradientSum
from actorcomm.training.logbook import Logbook
from actorcomm.training.memory import Watch, bytes_in
from actorcomm.training.options import Options
from actorcomm.training.pacing import Pacer, Teams
from actorcomm.training.recovery import cover
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sharded.whole import put_together
from actorcomm.training.share import Share
from actorcomm.training.sources import Cursor, Source, Span
from actorcomm.training.step import BaseStep
from actorcomm.training.tally import Tally
from actorcomm.training.touched import Touched, agree

log = logging.getLogger("actorcomm")

DOOR = "a step of trainer"
WEIGHING_INTERVAL_S = 10.0

Check = Callable[[Mapping[str, Any]], None]  # refuses the state in a checkpoint of another model


class Reduced(NamedTuple):
    """An attempt that has committed."""

    shares: Shares
    tally: Tally
    gradients: Mapping[str, Array]
    touched: Touched
    sum_of_squares: float | None = None  # of the whole gradient, if this rank has only a part


class Stepper:
    """It holds what goes on from one step to the next, but for the model."""

    is_local = True  # whether this rank has the whole model
    is_sharded = False  # whether a loss can take a part of the state with it

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        options: Options,
        learner: Learner | None = None,
        teams: Teams | None = None,
    ) -> None:
        self._comm, self._replica, self._options = comm, replica, options
        self.model = next(comm._model_numbers)
        self.cursor = Cursor()
        self.is_under_way = False  # Then a rank's first weights replace no shard, even at step 0.
        self.scale = Scale(1.0 if options.loss_scale is None else float(options.loss_scale.initial))
        self.feedback = Feedback()
        self.pacer = Pacer(comm, options, replica.smallest_batch, teams or (lambda: comm.members))
        self.unfinished: int | None = None  # a step that has begun, and not committed
        self.failure = ""  # why that cannot go on
        self.sums = self._new_sums()
        self.stopwatch = Stopwatch(comm._tree.meter)
        self.logbook: Logbook | None = None
        if options.log:
            self.logbook = Logbook(comm, options.log, options.log_every, self.stopwatch)
        self._updates, self._weighs_at = 0, 0.0
        self._weight = 0.0  # of the last step
        self._learning_rate: float | None = None  # the same, if there is a logbook
        self._watch = Watch(comm._engine.pool, options.release_above)
        if options.pool_bytes is not None:
            comm._engine.pool.limit_to(options.pool_bytes)
        self._registration = self.ask(Register(self.model, learner or replica.learner)).wait()

    def ask(self, message: object) -> Any:
        return self._comm._tree.ask("optimizer", message)

    def begin(self, kind: type[BaseStep[Any]], source: Source, span: Span) -> BaseStep[Any]:
        self._watch.look(self._replica.on_gpu)
        cursor, dealer = self.cursor, self.pacer.dealer(self.cursor.step)
        self.stopwatch.begin_step(cursor.step)
        scale, stopwatch = self.scale.value, self.stopwatch
        share = Share(self._replica, source, self.pacer, dealer, cursor, span, scale, stopwatch)
        self.unfinished = cursor.step
        return kind(share, partial(self._run, share))

    def evaluate(self, evaluation: Evaluation, dealer: Dealer, batch: range) -> Waits[Any]:
        def attempt(shares: Shares) -> Waits[Any]:
            evaluation.compute(shares[self._comm.rank])
            sums = yield from evaluation.gather(len(batch))
            return sums if tuple(shares) == self._comm.members else None

        return cover(self._comm, dealer, batch, attempt)

    # The model's state. Here every rank has all of it, so a loss takes no mending.

    def layout(self) -> dict[str, str]:
        return self._replica.layout()

    def whole_state(self) -> Waits[Mapping[str, Any]]:
        yield from ()
        return self._replica.named_state()

    def export_model(self) -> dict[str, Any]:
        learner, replica = self.ask(Export(self.model)).wait(), self._replica
        return {"learner": learner, "rest": replica.export_rest(), "layout": replica.layout()}

    def load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        yield from outcome(self.ask(Import(self.model, state["learner"])))
        self._replica.load_rest(state["rest"])

    def memory(self) -> dict[str, int]:
        """Bytes by kind, between two steps."""
        kinds = {
            "parameters": self._replica.params,
            "gradients": (self.sums.own, self.sums.total),
            "optimizer": self._replica.learner.export()["moments"],
            "residuals": self.feedback.memories,
        }
        return {kind: bytes_in(state) for kind, state in kinds.items()}

    def shards(self) -> OwnShards | None:
        """What a checkpoint needs of this rank in particular."""
        return None

    def complete(self, keeper: Keeper, saved: Saved, check: Check) -> Waits[Saved | None]:
        """A checkpoint as the founders need it."""
        if not saved.is_sharded:
            return saved
        return (yield from put_together(self._comm, keeper, saved, check, self._replica))

    def prepare_to_sync(self, save: Callable[[], Waits[bool]]) -> Waits[bool]:
        """Returns whether this rank may drain, as `save` does."""
        return save()

    def lacks_ranks(self) -> Waits[bool]:
        """After a sync. True if all must sync again."""
        yield from ()
        return False

    def restore(
        self, keeper: Keeper | None, check: Check, held: Mapping[str, Any] | None
    ) -> Waits[Saved | None]:
        """Then, with the state that has just come. Returns a checkpoint that all go back to."""
        yield from ()
        return None

    # A step.

    def note_end(self, index: int, samples: int, own_samples: int, weight: float) -> None:
        self.stopwatch.end_step(index, samples, own_samples, weight)
        self._comm._tree.gauges.stopwatch = self.stopwatch
        if (now := this_thread.platform.now()) >= self._weighs_at:
            try:
                self._weighs_at, self.stopwatch.memory = now + WEIGHING_INTERVAL_S, self.memory()
            except Exception as error:  # It runs the optimizer's code, and must not cost a step.
                self._weighs_at, self.stopwatch.memory = math.inf, {}
                log.warning("the statistics lack the trainer's memory: %s", describe_reason(error))

    def _new_sums(self) -> GradientSum:
        trained, is_exact = self._replica.trained(), self._options.reproducible
        return GradientSum(trained, self._comm.shared_empty, is_exact)

    def _run(self, share: Share, step: BaseStep[Any]) -> Iterator[Any]:
        """It starts with the inner loop, so it sees what the script has switched before that."""
        try:
            began = this_thread.platform.now()
            _warn_of_missing_state(self._comm)
            self._replica.begin_step()
            yield from self._take(share, step)
            self.pacer.last_step_s = this_thread.platform.now() - began
            self.unfinished = None
            if self.cursor != share.cursor:
                own = sum(map(len, share.rows))
                self.note_end(step.index, len(share.span.positions), own, self._weight)
                if self.logbook is not None:
                    self.logbook.note_step(step.index, self._scalars(step))
            vars(share).pop("sink", None)  # The step may live on, but not its gradients.
        except (Exception, KeyboardInterrupt) as error:
            self.failure = describe_reason(error)
            raise

    def _scalars(self, step: BaseStep[Any]) -> dict[str, float | None]:
        return {
            "loss": step.loss if self._weight else None,
            "grad_norm": None if step.skipped else step.grad_norm,
            "learning_rate": self._learning_rate,
            "loss_scale": None if self._options.loss_scale is None else step.loss_scale,
        }

    def _take(self, share: Share, step: BaseStep[Any]) -> Iterator[Any]:
        if self._replica.trained() is not self.sums.params:
            self.sums = self._new_sums()
        self.sums.reset()
        self._expect(share, self._comm.members, self._comm.rank, lambda part: part)
        codec = self.feedback.codec_for(self.pacer.codec)
        attempt = partial(self._attempt, share, codec)
        reduced, flight = yield from cover(self._comm, share.dealer, share.span.positions, attempt)
        self.sums.settle()
        yield from self._commit(share, step, reduced, is_mean=codec is not None)
        if reduced.tally.weight:
            flight.commit_residuals(set(reduced.gradients), step.skipped)

    def _expect(
        self, share: Share, ranks: Sequence[int], rank: int, narrow: Callable[[range], range]
    ) -> None:
        dealer, limit = share.dealer, self.pacer.limit

        def own(batch: range) -> list[range]:
            pieces = dealer.deal(batch, ranks).get(rank, ())
            return [narrow(part) or part[:1] for each in pieces for part in dealer.cut(each, limit)]

        share.source.expect(share.cursor, own)

    def _attempt(
        self, share: Share, codec: Codec | None, shares: Shares
    ) -> Generator[Any, None, tuple[Reduced, Flight] | None]:
        comm, sums, buffers = self._comm, self.sums, self._replica.buffers
        buckets = sums.buckets(self.pacer.bucket_bytes)
        share.sink = flight = Flight(comm, sums, buckets, codec, self.feedback)
        yield from share.compute(shares[comm.rank])
        tally = Tally(shares, list(sums.params), buffers.names)
        for piece, row in share.rows.items():
            tally.enter_piece(piece, row)
        tally.enter_flags(flight.is_stale, sums.has_spilled(), self.pacer.last_step_s)
        touched = yield from agree(comm, tally, sums.used, buffers, describe_end(share))
        yield from flight.land()
        # A sync of the user's, inside the step, may have acknowledged a loss.
        if comm.members != tuple(shares) or tally.is_stale:
            return None
        gradients = {name: sums.total_by_name[name] for name in touched.used}
        return Reduced(shares, tally, gradients, touched), flight

    def _commit(
        self, share: Share, step: BaseStep[Any], reduced: Reduced, is_mean: bool = False
    ) -> Waits[None]:
        shares, tally = reduced.shares, reduced.tally
        step.loss, step.grad_norm, step.skipped = tally.loss, math.nan, True
        self._weight = tally.weight
        step.shares = {rank: sum(map(len, pieces)) for rank, pieces in shares.items()}
        if self.logbook is not None:
            self._learning_rate = self._replica.learning_rate()
        if weight := tally.weight:  # A step in which nothing has any weight has no gradient.
            scale = 1.0 if is_mean else len(share.span.positions) / weight
            step.grad_norm, step.skipped = yield from self._update(reduced, scale)
        self._replica.buffers.rewind()
        if not step.skipped:
            self._replica.buffers.commit(reduced.touched.moved, reduced.touched.values)
        self.pacer.record(step.index, shares, tally)
        self.cursor = self.cursor.after(share.span)

    def _update(self, reduced: Reduced, scale: float) -> Waits[tuple[float, bool]]:
        """Returns the gradient's norm, and whether the step is skipped."""
        options, tally, norm = self._options, reduced.tally, math.inf
        skips_overflow = options.loss_scale is not None or options.reproducible
        if not tally.has_spilled:
            self._replica.check()
            self._updates += 1
            how = scale, options.clip_norm, skips_overflow, reduced.sum_of_squares
            update = Update(self.model, self._updates, reduced.gradients, *how)
            self.stopwatch.enter("update")
            norm = yield from outcome(self.ask(update))
            self.stopwatch.enter("other")
        is_skipped, why = skips_overflow and not math.isfinite(norm), "a gradient is not finite"
        if tally.has_spilled:
            why += f", or beyond the {FIXED_RANGE:g} for each sample that reproducible=True can sum"
        if options.loss_scale is not None:
            self.scale = options.loss_scale._after(self.scale, is_skipped)
            why += f"; the loss scale is now {self.scale.value:g}"
        if is_skipped and self._comm.rank == self._comm.leader:
            log.warning("step %d is skipped, since %s", self.cursor.step, why)
        return norm, is_skipped


def describe_end(share: Share) -> str:
    """Ranks whose data differs get a Mismatch."""
    size = f"{len(share.span.positions)} samples{', the last' * share.span.ends_epoch}"
    return f"the end of a step ({size}; {share.source.description})"


def _warn_of_missing_state(comm: Communicator) -> None:
    custody = comm._custody
    if any(door.startswith(DOOR) for door in custody.used_doors - custody.held_doors):
        warnings.warn(
            "this replacement takes a step before another trainer has its state. If one step uses "
            "both models, loop over zip(first.steps(...), second.steps(...))",
            stacklevel=1,
        )
