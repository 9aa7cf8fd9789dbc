"""Decides with the other members when to save, and has the clerk do it."""

import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

from actorcomm import storage
from actorcomm.actors.platform import this_thread
from actorcomm.errors import CheckpointError, InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.saving import list_problems
from actorcomm.storage import Flat
from actorcomm.training.checkpoints import contents, ledger, meetings
from actorcomm.training.checkpoints.clerk import Clerk, Order
from actorcomm.training.checkpoints.contents import Incomplete, Saved
from actorcomm.training.checkpoints.ledger import Action, Failure, Ledger, Report
from actorcomm.training.checkpoints.meetings import Meeting
from actorcomm.training.checkpoints.resuming import resuming
from actorcomm.training.script import Waits, outcome

log = logging.getLogger("actorcomm")

FIRST_RETRY_S, LONGEST_RETRY_S = 10.0, 3600.0  # It doubles with each failure in a row.


class Keeper:
    """One rank's part in a trainer's checkpoints."""

    def __init__(
        self,
        comm: Communicator,
        folder: Path,
        every_steps: int | None,
        every_seconds: float | None,
        keep: int | None,
    ) -> None:
        self._comm, self._folder, self._now = comm, folder, this_thread.platform.now
        self._every_steps, self._every_seconds = every_steps, every_seconds or math.inf
        self._due_at = self._now() + self._every_seconds
        self._clerk = Clerk(comm._tree, folder, keep)
        self._ledger, self._is_new = Ledger(), True
        self._told: Report | None = None  # while the others need not hear it again
        self._real_path, self._claim = os.path.realpath(folder), object()
        comm._tree.holdings.trainers_folders[self._real_path] = self._claim

    def resume(self) -> Waits[Saved | None]:
        """All founders get the newest checkpoint that is whole on any of their disks."""
        self._check_claim()
        comm, tree = self._comm, self._comm._tree
        yield from outcome(tree.perform("an earlier checkpoint", tree.errands.wait_for_all))
        saved, self._ledger, self._clerk.desk = yield from outcome(
            resuming(comm._engine, self._folder)
        )
        self._is_new, self._due_at = False, self._now() + self._every_seconds
        return saved

    def save_soon(self) -> None:
        """On all members: at the next boundary, even if that step has been saved before."""
        self._ledger, self._told = self._ledger._replace(is_owed=True), None

    def at_boundary(self, step: int, snapshot: Callable[[], Saved], is_last: bool) -> Waits[bool]:
        """Save if it is time, after `step` steps. Returns whether this rank may drain now.

        It waits for the disk only if no step follows: at the last one, when all members drain,
        and when the job is short of ranks. With shards, it may raise `Incomplete`.
        """
        self._check_claim()
        waits, failure = False, None
        while not (waits and self._ledger.has_dealt_with(step)):
            if waits:
                yield from self._clerk.pause()
            report = self._report(step, is_last or waits)
            has_news = report.halts or report != self._told
            meeting = yield from outcome(
                meetings.meet(self._comm._channel, report, self._ledger, has_news)
            )
            if meeting is not None:
                self._told, waits = report, ledger.must_wait(meeting.reports)
                failure = self._take_in(meeting) or failure
                yield from self._act(meeting, step, snapshot)
            if not waits:
                break
        if is_last and failure and self._ledger.safe_step != step:
            raise CheckpointError(self._describe(failure))
        is_released = self._comm.rank in self._ledger.released
        is_hurried = report.drains and self._comm._engine.standing.is_hurried
        return waits or is_released or is_hurried

    def _check_claim(self) -> None:
        if self._comm._tree.holdings.trainers_folders[self._real_path] is not self._claim:
            raise InvalidArgument(
                f"a trainer that was made after this one also has {self._folder} as its "
                "checkpoint_dir; give each trainer a folder of its own"
            )

    def _report(self, step: int, halts: bool) -> Report:
        standing, every = self._comm._engine.standing, self._every_steps
        is_due = every is not None and step // every > self._ledger.step // every
        return Report(
            self._comm.rank,
            0 if standing.view is None else standing.view.number,
            self._is_new,
            (is_due or self._now() >= self._due_at) and not self._is_new,
            standing.is_draining,
            halts,
            self._clerk.look(),
        )

    def _take_in(self, meeting: Meeting) -> Failure | None:
        self._is_new = False
        self._ledger, failure = ledger.take_in(meeting.ledger, meeting.reports)
        if (safe_step := self._ledger.safe_step) not in (None, meeting.ledger.safe_step):
            self._comm._tree.meter.note_checkpoint(safe_step or 0)
        if failure is not None:
            doublings = min(self._ledger.failures - 2, 16)
            retry_s = min(FIRST_RETRY_S * 2.0**doublings, LONGEST_RETRY_S)
            self._due_at = min(self._due_at, self._now() + retry_s)
            if meeting.speaks_for_node:
                log.warning("%s", self._describe(failure))
        return failure

    def _act(self, meeting: Meeting, step: int, snapshot: Callable[[], Saved]) -> Waits[None]:
        action = ledger.choose(self._ledger, meeting.reports, step)
        if action is Action.SURVEY:
            self._clerk.survey(meeting.token)
            self._ledger, self._told = self._ledger._replace(is_surveyed=True), None
        elif action is Action.SAVE:
            yield from self._save(meeting, step, snapshot())
            self._due_at, self._told = self._now() + self._every_seconds, None

    def _save(self, meeting: Meeting, step: int, saved: Saved) -> Waits[None]:
        me, before, own = self._comm.rank, self._ledger, contents.own_part(saved)
        view, members, owners, copies, arrived = yield from outcome(
            meetings.dispatch(self._comm._channel, self._clerk.desk.disk, own, before.avoided)
        )
        if saved.shards is not None and saved.shards.holders != members:
            raise Incomplete
        name = storage.name_of(before.number + 1, view, step, meeting.token)
        writers = [copy.writers for copy in copies]
        self._ledger = ledger.begin(before, meeting.reports, step, name, writers)

        def take_parts() -> dict[str, Flat]:
            owned = arrived | ({} if own is None else {me: own})
            parts = {contents.part_of(rank): part for rank, part in owned.items()}
            if any(copy.scribe == me for copy in copies):
                parts |= contents.common_parts(saved, members, owners)
            return parts

        if any(me in each for each in writers):
            order = Order(name, view, step, contents.all_parts(owners), before.damaged)
            self._clerk.write(order, take_parts)

    def _describe(self, failure: Failure) -> str:
        where = list_problems(list(failure.problems), list(failure.problems.values()))
        if failure.whole_copies:
            return f"the checkpoint of step {failure.step} lies on one disk only: it failed {where}"
        return (
            f"the checkpoint of step {failure.step} failed {where}. Earlier ones are unharmed; "
            f"see that {self._folder} can be written, and has room for one more."
        )
