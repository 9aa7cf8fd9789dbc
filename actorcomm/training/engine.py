"""What both trainers are: the loop over the steps, and the state that passes between ranks."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from actorcomm.arrays import values
from actorcomm.errors import CheckpointError, InvalidArgument, Mismatch, require_count
from actorcomm.optim.actor import Export, Import
from actorcomm.optim.learner import copy_beside
from actorcomm.optim.scaling import Scale
from actorcomm.rank.communicator import Communicator
from actorcomm.training import extra as extras
from actorcomm.training.averages import swapping_in_averages
from actorcomm.training.checkpoints import Keeper, Saved, export_model
from actorcomm.training.evaluation import Evaluation
from actorcomm.training.options import Options
from actorcomm.training.replay import End, Replay
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script, Waits, block_on, outcome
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
        self, comm: Communicator, replica: Replica, options: Options, extra: dict[Any, Any] | None
    ) -> None:
        self.extra = extras.check_extra(extra)
        self._comm, self._replica, self._options = comm, replica, options
        self._stepper, self._replay = Stepper(comm, replica, options), Replay()
        # Ranks that differ in anything here get a Mismatch.
        settings = f"{options.describe()}, {replica.describe()}"
        self._door = f"{DOOR} {self._stepper.model} ({settings})"
        self._keeper: Keeper | None = None
        if options.checkpoint_dir is not None:
            when = options.checkpoint_every, options.checkpoint_seconds
            folder = Path(options.checkpoint_dir)
            self._keeper = Keeper(comm, folder, *when, options.checkpoint_keep)
        self._has_state = False  # the job's
        self._has_stepped = False
        self._is_synced = False  # No step has followed the last sync.
        self._is_averaged = False

    @property
    def optimizer(self) -> Any:
        return self._replica.optimizer

    def model_state(self) -> dict[str, Any]:
        """A copy of the whole model, under its own names. All ranks call it."""
        self._take_state()
        return {
            name: copy_beside(value, value) for name, value in self._replica.named_state().items()
        }

    def export(self, path: str | os.PathLike[str]) -> Path | None:
        """Write the model to `path`/model.safetensors, or to a file of that kind. All ranks call
        it. A script that is passing through what has been done before gets None."""
        self._take_state()
        if self._replay.repeats:
            return None
        return block_on(export_model(self._comm, path, self._replica.named_state()))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the model has the weights that `AveragedAdam` has averaged. All that it had
        before, buffers too, is back afterwards."""
        self._take_state()
        with swapping_in_averages(self._replica):
            was_averaged, self._is_averaged = self._is_averaged, True
            try:
                yield
            finally:
                self._is_averaged = was_averaged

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
        with contextlib.closing(source):
            while True:
                if not self._is_synced:
                    yield from self._sync(end)
                yield from self._catch_up(end)
                cursor = stepper.cursor
                span = None if end.is_reached(cursor) else source.span(cursor)
                if span is None and not end.is_reached(cursor):
                    if not cursor.position:
                        raise InvalidArgument(
                            f"epoch {cursor.epoch} has too few samples for a step"
                        )
                    stepper.cursor = Cursor(
                        cursor.step, cursor.epoch + 1, 0
                    )  # The data has shrunk.
                    continue
                if span is None:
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
            log.warning("rank %d evaluates alone, since the others kept no result", comm.rank)
        dealer = self._stepper.pacer.last_dealer
        size = size or options.micro_batch or self._stepper.pacer.even_share
        with contextlib.closing(open_source(size)) as source, self._replica.evaluating():
            how = replace(dealer, micro_batch=size), measure, options.reproducible
            result = block_on(Evaluation(comm, self._replica, source, *how).run(replay.is_alone))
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
        may_drain = True
        if keeper is not None and self._has_state:
            is_last = end is not None and end.is_reached(cursor)
            may_drain = yield from keeper.at_boundary(cursor.step, self._snapshot, is_last)
        elif keeper is not None and not comm.joined_late:
            self._resume((yield from keeper.resume()))
        step, export = self._stepper.cursor.step, self._export_to_peer
        syncing = comm._custody.sync(self._door, export, None, None, step=step, may_drain=may_drain)
        if (state := (yield from outcome(syncing))) is not None:
            self._take_from_peer(state)
        self._has_state = self._is_synced = True

    def _export(self) -> dict[str, Any]:
        """What goes into checkpoints too, so later releases must go on reading it."""
        stepper, replica, options = self._stepper, self._replica, self._options
        return {
            "learner": stepper.ask(Export(stepper.model)).wait(),
            "rest": replica.export_rest(),
            "cursor": tuple(stepper.cursor),
            "scale": None if options.loss_scale is None else tuple(stepper.scale),
            "codec": stepper.feedback.last_codec,
            "extra": extras.export(self.extra),
            "layout": replica.layout(),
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
        yield from outcome(self._stepper.ask(Import(self._stepper.model, state["learner"])))
        self._replica.load_rest(state["rest"])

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
        return (
            self._export() if held is None else {**held, "conditions": self._conditions()}
        ) | live

    def _take_from_peer(self, state: dict[str, Any]) -> None:
        if differences := _compare(self._conditions(), state["conditions"], "on its peer"):
            raise Mismatch(
                f"rank {self._comm.rank} would not compute the same bits as the others: "
                f"{differences}. Use alike machines and versions, or reproducible=False."
            )
        self._hold(state)
        self._replay.is_alone = not state["is_resuming"]
        self._stepper.pacer.load(state["pacer"])

    def _snapshot(self) -> Saved:
        return Saved(self._export(), self._stepper.feedback.export(self._stepper.sums.own_by_name))

    def _resume(self, saved: Saved | None) -> None:
        if saved is None:
            return
        folder, state = self._options.checkpoint_dir, saved.state
        if differences := _compare(self._replica.layout(), state["layout"], "there"):
            raise CheckpointError(
                f"the checkpoint in {folder} is of another model: {differences}. "
                "To start afresh, give another checkpoint_dir."
            )
        differences = _compare(self._conditions(), state["conditions"], "there")
        if differences and self._comm.rank == self._comm.leader:
            log.warning(
                "training goes on from %s, but not as it would have: %s", folder, differences
            )
        self._hold(state)
        self._stepper.feedback.restore(saved.residuals)


def _compare(own: Mapping[str, object], other: Mapping[str, object], where: str) -> str:
    differences = [
        f"{name} is {own.get(name, 'absent')} here and {other.get(name, 'absent')} {where}"
        for name in {**own, **other}
        if own.get(name) != other.get(name)
    ]
    more = ", and more" * (len(differences) > MAX_NAMED_DIFFERENCES)
    return "; ".join(differences[:MAX_NAMED_DIFFERENCES]) + more
