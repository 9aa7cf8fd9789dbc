"""What happens between two steps: saving, the sync, and taking a peer's or a checkpoint's state."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from actorcomm.arrays import values
from actorcomm.comm.exchanges import fit_text
from actorcomm.errors import Mismatch, StateLost
from actorcomm.rank.communicator import Communicator
from actorcomm.training import extra as extras
from actorcomm.training.checkpoints import Keeper, Saved
from actorcomm.training.replay import End, Replay
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sources import Cursor
from actorcomm.training.state import TrainerState, compare

log = logging.getLogger("actorcomm")


class Boundary:
    """`end` is where the current call of `steps` ends, or None before the first."""

    def __init__(self, comm: Communicator, state: TrainerState) -> None:
        self._comm, self._state, self._stepper = comm, state, state.stepper
        door = f"a {state.unit} of trainer {state.stepper.model} ({state.describe()})"
        self._door = fit_text(door)  # as the custody lists it
        self._keeper: Keeper | None = None
        if (options := state.options).checkpoint_dir is not None:
            when = options.checkpoint_every, options.checkpoint_seconds
            self._keeper = Keeper(
                comm, Path(options.checkpoint_dir), *when, options.checkpoint_keep
            )
        self.replay = Replay()
        self.has_state = False  # the job's
        self.is_synced = False  # No step has followed the last sync.
        self._acquainted: set[object] = set()  # the members as of then
        self._owes_another = False  # That sync came without its save.
        self._why_barred: str | None = None

    @property
    def catching_up(self) -> str:
        """Why a replacement can do nothing with the others."""
        call = f"{self._state.unit}s()"
        return (
            f"this replacement is passing through calls of {call} that the others have finished. "
            f"Make one call of {call}, and put collectives inside its loop."
        )

    def bar_operations(self, why: str | None) -> None:
        """The user's own then raise, with that reason."""
        self._why_barred = why
        if self.has_state:
            self._comm._custody.out_of_step = self.catching_up if self.replay.is_alone else why

    def cross(self, end: End) -> Waits[None]:
        """All that is due before the next step."""
        while True:
            if not self.is_synced:
                yield from self.sync(end)
            yield from self.catch_up(end)
            if self.replay.is_behind or not self._owes_another:
                return
            self.is_synced = False

    def finish(self, end: End) -> None:
        """The call of `steps` has ended."""
        if not self.replay.is_behind:
            self._save_before_next_step()
        self.replay.finish(end)

    def sync(self, end: End | None) -> Waits[None]:
        comm, keeper, stepper = self._comm, self._keeper, self._stepper
        custody, standing, cursor = comm._custody, comm._engine.standing, stepper.cursor
        if cursor.position == 0 and cursor.step:  # It should fail now, and not in a recovery.
            values.outline_of(extras.export(self._state.extra), "extra")
        # One that has come in at another door cannot take part in a save before it has the state.
        self._owes_another = self.has_state and not set(standing.members) <= self._acquainted
        may_drain = not self._owes_another
        if not self.has_state:
            self._state.begin()
            if keeper is not None and not (custody.must_knock or self._door in custody.used_doors):
                yield from self._resume(keeper)
        elif not self._owes_another:
            is_last = end is not None and end.is_reached(cursor)
            may_drain = yield from stepper.prepare_to_sync(partial(self._save, is_last))
        while True:
            export, step = self._export_to_peer, stepper.cursor.step
            syncing = custody.sync(self._door, export, None, None, True, step, may_drain)
            if (taken := (yield from outcome(syncing))) is not None:
                self._take_from_peer(taken)
            if not (yield from stepper.lacks_ranks()):
                break
        if saved := (yield from stepper.restore(keeper, self._state.check, self.replay.held)):
            self._fall_back_to(saved.state)
        if taken is not None or not self.has_state:  # A handover's buffers are of no more use.
            comm._engine.pool.release_idle(older_than_s=0)
        self.has_state = self.is_synced = True
        self._acquainted = set(standing.members)
        if stepper.logbook is not None:
            stepper.logbook.after_sync(stepper.cursor.step)

    def catch_up(self, end: End | None) -> Waits[None]:
        """Load the state that has come, as far as the script has reached its place."""
        if (held := self.replay.held) is None:
            return
        if not self.replay.is_past(end, self._stepper.cursor):
            yield from self._state.load(held)
            self.replay.arrive()
        elif not self.replay.calls:  # The script may well save the model on its way.
            weights = held["learner"] | {"settings": None}
            yield from self._state.load_model(held | {"learner": weights})
        self.bar_operations(self._why_barred)

    def _export(self) -> dict[str, Any]:
        return self._state.export() | {"replay": self.replay.export()}

    def _hold(self, state: dict[str, Any]) -> None:
        self.replay.load(state["replay"])
        self.replay.held, self._stepper.cursor = state, Cursor(*state["cursor"])

    # Peers.

    def _export_to_peer(self) -> dict[str, Any]:
        held, stepper = self.replay.held, self._stepper
        state = self._export() if held is None else held | {"conditions": self._state.conditions()}
        return state | {
            "pacer": stepper.pacer.export(),
            "logbook": stepper.logbook and stepper.logbook.export(),
            "is_resuming": held is not None,
            "owes_another": self._owes_another,
            "is_under_way": stepper.is_under_way,
        }

    def _take_from_peer(self, state: dict[str, Any]) -> None:
        if differences := compare(self._state.conditions(), state["conditions"], "on its peer"):
            raise Mismatch(
                f"rank {self._comm.rank} would not compute the same bits as the others: "
                f"{differences}. Use alike machines and versions, or reproducible=False."
            )
        if (entries := state.pop("logbook")) and self._stepper.logbook is not None:
            self._stepper.logbook.load(entries)
        self._hold(state)
        self.replay.is_alone, self._owes_another = not state["is_resuming"], state["owes_another"]
        self._stepper.is_under_way |= state["is_under_way"]
        self._stepper.pacer.load(state["pacer"])

    # Checkpoints.

    def _save(self, is_last: bool) -> Waits[bool]:
        """If it is time. Returns whether this rank may drain."""
        if self._keeper is None:
            return True
        step, stopwatch = self._stepper.cursor.step, self._stepper.stopwatch
        stopwatch.enter("checkpoint")
        may_drain = yield from self._keeper.at_boundary(step, self._snapshot, is_last)
        stopwatch.enter("other")
        return may_drain

    def _save_before_next_step(self) -> None:
        """Shards can be lost, and no checkpoint shows yet how the script goes on from here."""
        if self._keeper is not None and self._stepper.is_sharded:
            self._keeper.save_soon()
            self._owes_another = True

    def _snapshot(self) -> Saved:
        stepper = self._stepper
        residuals = stepper.feedback.export(stepper.sums.own_by_name)
        return Saved(self._export(), residuals, stepper.shards())

    def _resume(self, keeper: Keeper) -> Waits[None]:
        if (saved := (yield from keeper.resume())) is not None:
            self._state.check(saved.state)
            saved = yield from self._stepper.complete(keeper, saved, self._state.check)
        if saved is None:
            self._save_before_next_step()
            return
        differences = compare(self._state.conditions(), saved.state["conditions"], "there")
        if differences and self._comm.rank == self._comm.leader:
            folder = self._state.options.checkpoint_dir
            log.warning(
                "training goes on from %s, but not as it would have: %s", folder, differences
            )
        self._hold(saved.state)
        self._stepper.feedback.restore(saved.residuals)

    def _fall_back_to(self, state: dict[str, Any]) -> None:
        if len(state["replay"]["ends"]) < len(self.replay.export()["ends"]):
            raise StateLost(
                "a shard is lost, and the last checkpoint is from an earlier call of steps(), "
                "so the script has to run again. Start the job anew, and it resumes."
            )
        self.replay.held, self._stepper.cursor = state, Cursor(*state["cursor"])
