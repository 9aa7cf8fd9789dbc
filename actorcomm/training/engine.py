"""What both trainers are: the loop over the steps, and the state that passes between ranks."""

import contextlib
import hashlib
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from actorcomm.arrays import values
from actorcomm.errors import (
    CheckpointError,
    InvalidArgument,
    MembershipChanged,
    Mismatch,
    StateLost,
    require_count,
)
from actorcomm.optim.learner import copy_beside
from actorcomm.optim.scaling import Scale
from actorcomm.rank.communicator import Communicator
from actorcomm.telemetry.stats import Stats
from actorcomm.training import extra as extras
from actorcomm.training.averages import swapping_in_averages
from actorcomm.training.checkpoints import Keeper, Saved, export_model
from actorcomm.training.evaluation import Evaluation
from actorcomm.training.logbook import check_scalars
from actorcomm.training.options import Options
from actorcomm.training.recovery import recover
from actorcomm.training.replay import End, Replay
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script, Waits, block_on, outcome
from actorcomm.training.sharded.scheme import Scheme
from actorcomm.training.sharded.stepper import ShardedStepper
from actorcomm.training.sources import Cursor, Sampling, Source
from actorcomm.training.step import BaseStep
from actorcomm.training.stepping import DOOR, Stepper

log = logging.getLogger("actorcomm")

MAX_NAMED_DIFFERENCES = 3
_CATCHING_UP = (
    "this replacement is passing through calls of steps() that the others have finished. Make one "
    "call of steps(), and put collectives inside its loop, as under `if step.ends_epoch`."
)


def check_comm(comm: object) -> None:
    if not isinstance(comm, Communicator) or comm._channel.group.ranks:
        raise InvalidArgument(
            "comm must come from `with actorcomm.connect() as comm`, and not be a group"
        )


class Engine:
    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        options: Options,
        extra: dict[Any, Any] | None,
        scheme: Scheme | None = None,
    ) -> None:
        self.extra = extras.check_extra(extra)
        self._comm, self._replica, self._options = comm, replica, options
        made = comm, replica, options
        self._stepper = Stepper(*made) if scheme is None else ShardedStepper(*made, scheme)
        self._replay = Replay()
        # Ranks that differ in anything here get a Mismatch.
        settings = f"{options.describe()}, {self._describe_model()}"
        self._door = f"{DOOR} {self._stepper.model} ({settings})"
        self._keeper: Keeper | None = None
        if options.checkpoint_dir is not None:
            when = options.checkpoint_every, options.checkpoint_seconds
            folder = Path(options.checkpoint_dir)
            self._keeper = Keeper(comm, folder, *when, options.checkpoint_keep, scheme is not None)
        self._has_state = False  # the job's
        self._has_stepped = False
        self._is_synced = False  # No step has followed the last sync.
        self._acquainted: set[object] = set()  # the members as of then
        self._owes_boundary = False  # That sync came without its save, so another follows.
        self._is_averaged = False

    @property
    def optimizer(self) -> Any:
        """The one that was passed in. Change its settings between steps, alike on all ranks."""
        return self._replica.optimizer

    def model_state(self) -> dict[str, Any]:
        """A copy of the whole model, under its own names. All ranks call it."""
        state = self._whole_state()
        return (
            state
            if not self._stepper.is_local
            else {name: copy_beside(value, value) for name, value in state.items()}
        )

    def export(self, path: str | os.PathLike[str]) -> Path | None:
        """Write the model to `path`/model.safetensors, or to a file of that kind. All ranks call
        it. A script that is passing through what has been done before gets None."""
        self._take_state()
        if self._replay.repeats:
            return None
        return block_on(export_model(self._comm, path, self._whole_state()))

    def stats(self, *, reset: bool = False) -> Stats:
        """As `comm.stats()`, with this trainer's steps as its `training`."""
        return self._comm._tree.gauges.stats(self._stepper.stopwatch, reset)

    def gather_stats(self) -> Stats:
        """All ranks' `stats()` in one, whatever dies. All ranks call it, between two steps."""
        comm, stopwatch = self._comm, self._stepper.stopwatch
        self._take_state()
        while not self._replay.is_alone:
            try:
                gathering = comm._start("gather_stats", comm._tree.gauges.gathering, stopwatch)
                stats: Stats = gathering.wait()
                return stats
            except MembershipChanged:
                block_on(recover(comm))
        return self.stats()

    def log(self, scalars: Mapping[str, Any]) -> None:
        """Give the loggers numbers of your own, for the step that committed last. All ranks call
        it, between two steps. A script that is passing through what has been done logs nothing."""
        checked = check_scalars(scalars)
        self._take_state()
        if (logbook := self._stepper.logbook) is not None and not self._replay.is_behind:
            logbook.add(max(0, self._count_steps_seen() - 1), checked)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the model has the weights that `AveragedAdam` has averaged. All that it had
        before, buffers too, is back afterwards."""
        self._take_state()
        if self._options.zero_stage:
            raise InvalidArgument(
                "under ZeRO the averages are sharded; to use them, open the checkpoint_dir with a "
                "trainer of zero_stage=0"
            )
        with swapping_in_averages(self._replica):
            was_averaged, self._is_averaged = self._is_averaged, True
            try:
                yield
            finally:
                self._is_averaged = was_averaged

    def _count_steps_seen(self) -> int:
        """Those that have committed, as the user's loop knows it."""
        return self._stepper.cursor.step

    def _describe_model(self) -> str:
        digest = hashlib.sha256(repr(self._stepper.layout()).encode()).hexdigest()[:8]
        return f"optimizer={type(self.optimizer).__name__}, params=#{digest}"

    def _whole_state(self) -> dict[str, Any]:
        self._take_state()
        self._check_not_alone("gather the model")
        return dict(block_on(self._stepper.whole_state()))

    def _check_not_alone(self, what: str) -> None:
        if self._replay.is_alone and not self._stepper.is_local:
            raise InvalidArgument(f"a rank of a sharded model cannot {what} alone: {_CATCHING_UP}")

    def _sampling(self, drop_last: bool) -> Sampling:
        options = self._options
        return Sampling(options.global_batch, options.shuffle, options.seed, bool(drop_last))

    def _script(
        self, kind: type[BaseStep[Any]], source: Source, epochs: int | None, max_steps: int | None
    ) -> Script[Any]:
        if epochs is None and max_steps is None:
            epochs = 1
        end = End(
            math.inf if epochs is None else require_count("epochs", epochs, 0),
            math.inf if max_steps is None else require_count("max_steps", max_steps, 0),
        )
        cursor = self._stepper.cursor
        if self._has_stepped and end.is_reached(cursor):
            warnings.warn(
                f"there are no steps left after {cursor.step} steps and {cursor.epoch} epochs: "
                "epochs and max_steps count from the start of training",
                stacklevel=3,
            )
        return Script(self._steps(kind, source, end), self._check_may_step)

    def _check_committed(self) -> None:
        if self._stepper.failure:
            raise InvalidArgument(
                f"step {self._stepper.unfinished} ended in {self._stepper.failure}, and this rank "
                "cannot finish it. Let it exit: the others compute its share."
            )
        if self._stepper.unfinished is not None:
            raise InvalidArgument(
                f"step {self._stepper.unfinished} has not committed. Run `for ... in step` to its "
                "end before going on."
            )

    def _check_may_step(self) -> None:
        self._check_committed()
        if self._is_averaged:
            raise InvalidArgument("leave `with trainer.averaged()` before the next step")

    def _steps(self, kind: type[BaseStep[Any]], source: Source, end: End) -> Iterator[Any]:
        stepper = self._stepper
        stepper.stopwatch.stop()
        with contextlib.closing(source):
            while True:
                if not self._is_synced:
                    yield from self._sync(end)
                yield from self._catch_up(end)
                if self._owes_boundary and not self._replay.is_behind:
                    self._is_synced = False
                    continue
                cursor = stepper.cursor
                has_ended = self._replay.is_behind or end.is_reached(cursor)
                span = None if has_ended else source.span(cursor)
                if span is None and not has_ended:
                    if not cursor.position:
                        raise InvalidArgument(
                            f"epoch {cursor.epoch} has too few samples for a step"
                        )
                    # The data has shrunk. This may be the end, at which a checkpoint is due.
                    stepper.cursor, self._is_synced = Cursor(cursor.step, cursor.epoch + 1), False
                    continue
                if span is None:
                    if self._keeper is not None and not self._replay.is_alone:
                        self._keeper.begin_anew()
                    self._replay.finish(end)
                    return
                step = stepper.begin(kind, source, span)
                self._is_synced, self._has_stepped = False, True
                yield step
                del step

    def _evaluate(
        self, open_source: Callable[[int], Source], measure: Callable[[Any], Any], batch: int | None
    ) -> Any:
        """`open_source` takes the size of a batch."""
        comm, options, replay = self._comm, self._options, self._replay
        size = None if batch is None else require_count("batch_size", batch, 1)
        self._take_state()
        if replay.repeats and (result := replay.recall()) is not None:
            return result
        if replay.is_alone:
            self._check_not_alone("evaluate")
            log.warning("rank %d evaluates alone, since the others kept no result", comm.rank)
        dealer = self._stepper.pacer.last_dealer
        size = size or options.micro_batch or self._stepper.pacer.even_share
        self._stepper.stopwatch.enter("evaluation")
        with contextlib.closing(open_source(size)) as source, self._replica.evaluating():
            how = replace(dealer, micro_batch=size), measure, options.reproducible
            result = block_on(
                Evaluation(comm, self._replica, source, *how).run(
                    None if replay.is_alone else self._stepper.evaluate
                )
            )
        self._stepper.stopwatch.enter("other")
        if self._is_synced and not replay.is_behind:
            replay.keep(result)
        return result

    def _take_state(self) -> None:
        """For a call that may come before the first step."""
        self._check_committed()
        if not self._has_state:
            block_on(self._sync(None))
            block_on(self._catch_up(None))

    def _note_whether_behind(self) -> None:
        self._comm._custody.out_of_step = _CATCHING_UP if self._replay.is_alone else None

    def _sync(self, end: End | None) -> Waits[None]:
        comm, keeper, cursor = self._comm, self._keeper, self._stepper.cursor
        if cursor.position == 0 and cursor.step:  # It should fail now, and not in a recovery.
            values.outline_of(extras.export(self.extra), "extra")
        may_drain, stepper = True, self._stepper
        custody, standing = comm._custody, comm._engine.standing
        # One that has come in at another door cannot take part in a save before it has the state.
        self._owes_boundary = self._has_state and not set(standing.members) <= self._acquainted
        if self._has_state and not self._owes_boundary:
            is_last = end is not None and end.is_reached(cursor)
            may_drain = yield from stepper.prepare_to_sync(partial(self._save, is_last))
        elif self._owes_boundary:
            may_drain = False
        elif keeper is not None and not (custody.must_knock or self._door in custody.used_doors):
            yield from self._resume(keeper)
        while True:
            export, step = self._export_to_peer, stepper.cursor.step
            syncing = custody.sync(self._door, export, None, None, True, step, may_drain)
            if (state := (yield from outcome(syncing))) is not None:
                self._take_from_peer(state)
            if not (yield from stepper.lacks_ranks()):
                break
        saved = yield from stepper.restore(keeper, self._check_layout, self._replay.held)
        if saved is not None:
            if len(saved.state["replay"]["ends"]) < len(self._replay.export()["ends"]):
                raise StateLost(
                    "a shard is lost, and the last checkpoint is from an earlier call of steps(), "
                    "so the script has to run again. Start the job anew, and it resumes."
                )
            self._replay.held, stepper.cursor = saved.state, Cursor(*saved.state["cursor"])
        if state is not None or not self._has_state:  # A handover's buffers are of no more use.
            comm._engine.pool.release_idle(older_than_s=0)
        self._has_state = self._is_synced = True
        self._acquainted = set(standing.members)
        if stepper.logbook is not None:
            stepper.logbook.after_sync(stepper.cursor.step)

    def _save(self, is_last: bool) -> Waits[bool]:
        """If it is time. Returns whether this rank may drain."""
        if self._keeper is None:
            return True
        step, stopwatch = self._stepper.cursor.step, self._stepper.stopwatch
        stopwatch.enter("checkpoint")
        may_drain = yield from self._keeper.at_boundary(step, self._snapshot, is_last)
        stopwatch.enter("other")
        return may_drain

    def _export(self) -> dict[str, Any]:
        """What goes into checkpoints too, so later releases must go on reading it."""
        stepper, options = self._stepper, self._options
        return stepper.export_model() | {
            "cursor": tuple(stepper.cursor),
            "scale": None if options.loss_scale is None else tuple(stepper.scale),
            "codec": stepper.feedback.last_codec,
            "extra": extras.export(self.extra),
            "conditions": self._conditions(),
            "replay": self._replay.export(),
        }

    def _hold(self, state: dict[str, Any]) -> None:
        self._replay.load(state["replay"])
        self._replay.held, self._stepper.cursor = state, Cursor(*state["cursor"])

    def _catch_up(self, end: End | None) -> Waits[None]:
        """At the top of a step, at the end of a call of `steps`, or before the first."""
        stepper, replay = self._stepper, self._replay
        if (state := replay.held) is None:
            return
        if not replay.is_past(end, stepper.cursor):
            yield from self._load(state)
            replay.arrive()
        elif not replay.calls:  # The script may well save the model on its way.
            yield from self._load_model(state | {"learner": state["learner"] | {"settings": None}})
        self._note_whether_behind()

    def _load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        return self._stepper.load_model(state)

    def _load(self, state: Mapping[str, Any]) -> Waits[None]:
        stepper = self._stepper
        yield from self._load_model(state)
        stepper.cursor, stepper.feedback.last_codec = Cursor(*state["cursor"]), state["codec"]
        if self._options.loss_scale is not None and state["scale"] is not None:
            stepper.scale = Scale(*state["scale"])
        extras.refill(self.extra, state["extra"])

    def _conditions(self) -> dict[str, object]:
        """What must stay the same for training to go on as it would have."""
        options = self._options
        exact = {"micro_batch": options.micro_batch} | self._replica.environment()
        order = {name: getattr(options, name) for name in ("global_batch", "shuffle", "seed")}
        return order | (exact if options.reproducible else {})

    def _export_to_peer(self) -> dict[str, Any]:
        held = self._replay.held
        live = {"pacer": self._stepper.pacer.export(), "is_resuming": held is not None}
        live["owes_boundary"] = self._owes_boundary
        if self._stepper.logbook is not None:
            live["logbook"] = self._stepper.logbook.export()
        return (
            self._export() if held is None else {**held, "conditions": self._conditions()}
        ) | live

    def _take_from_peer(self, state: dict[str, Any]) -> None:
        if differences := _compare(self._conditions(), state["conditions"], "on its peer"):
            raise Mismatch(
                f"rank {self._comm.rank} would not compute the same bits as the others: "
                f"{differences}. Use alike machines and versions, or reproducible=False."
            )
        if (entries := state.pop("logbook", None)) and self._stepper.logbook is not None:
            self._stepper.logbook.load(entries)
        self._hold(state)
        self._replay.is_alone, self._owes_boundary = (
            not state["is_resuming"],
            state["owes_boundary"],
        )
        self._stepper.pacer.load(state["pacer"])

    def _snapshot(self) -> Saved:
        stepper = self._stepper
        residuals = stepper.feedback.export(stepper.sums.own_by_name)
        return Saved(self._export(), residuals, stepper.shards())

    def _check_layout(self, state: Mapping[str, Any]) -> None:
        if differences := _compare(self._stepper.layout(), state["layout"], "there"):
            raise CheckpointError(
                f"the checkpoint in {self._options.checkpoint_dir} is of another model: "
                f"{differences}. To start afresh, give another checkpoint_dir."
            )

    def _resume(self, keeper: Keeper) -> Waits[None]:
        if (saved := (yield from keeper.resume())) is not None:
            self._check_layout(saved.state)
            saved = yield from self._stepper.complete(keeper, saved, self._check_layout)
        if saved is None:
            return
        differences = _compare(self._conditions(), saved.state["conditions"], "there")
        if differences and self._comm.rank == self._comm.leader:
            folder = self._options.checkpoint_dir
            log.warning(
                "training goes on from %s, but not as it would have: %s", folder, differences
            )
        self._hold(saved.state)
        self._stepper.feedback.restore(saved.residuals)


def _compare(own: Mapping[str, object], other: Mapping[str, object], where: str) -> str:
    differences = [
        f"{name} is {own.get(name, 'absent')} here and {other.get(name, 'absent')} {where}"
        for name in {**own, **other}
        if own.get(name) != other.get(name)
    ]
    more = ", and more" * (len(differences) > MAX_NAMED_DIFFERENCES)
    return "; ".join(differences[:MAX_NAMED_DIFFERENCES]) + more
