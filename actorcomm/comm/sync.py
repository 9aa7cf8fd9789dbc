"""`sync`: the boundary at which losses are acknowledged, and newcomers admitted and given state.

Each owner of state, which is the user or a trainer, has a *door* of its own. A newcomer knocks at
the door of its first sync and is let in only there, so that it always gets the state it expects.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges, offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.handover import Handover, Parcel
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Admission, Interruption, Party, Pending, Raised, Steps
from actorcomm.comm.termination import drain_on_sigterm
from actorcomm.errors import Drained, InvalidArgument, StateLost, name_ranks
from actorcomm.protocol.handover import Shard, Status, choose_donors, choose_leavers
from actorcomm.protocol.messages import Knock, Stateful, View
from actorcomm.transports.base import Move

_HAS_NEWS = b"!"
_NOT_ADMITTED = (
    "this process has joined late, so its first operation must be sync(), or a trainer's "
    "step. Skip the calls that come earlier `if comm.joined_late`."
)


class Custody:
    """What this rank knows about the job's state."""

    def __init__(self, engine: Engine, newcomer: bool, takes_sigterm: bool = False) -> None:
        self.engine, self._takes_sigterm = engine, takes_sigterm
        self.next_step = 0
        self.newcomer = newcomer
        self.must_knock = newcomer
        # Why this rank may not start an operation: the others are elsewhere in the script.
        self.out_of_step = _NOT_ADMITTED if newcomer else None
        self.held_doors: set[str] = set()
        self.used_doors: set[str] = set()

    def sync(
        self,
        door: str,
        export: Callable[[], object] | None,
        shard: Shard,
        unchanged: object,
        ends_step: bool = True,
        step: int | None = None,
        may_drain: bool = True,
    ) -> Operation[Any]:
        """Start a sync. Its result is the state of a peer, or `unchanged` if none was needed.

        `export` gives this rank's state, and is called only if another rank needs it. A rank
        drains only at a sync that `ends_step`, and only if it `may_drain`. `step` numbers the next
        one, which by default is a count of such syncs.
        """
        if ends_step:
            self.engine.standing.step = step = self.next_step if step is None else step
            self.next_step = step + 1
        if self._takes_sigterm and export is not None:
            self._takes_sigterm = False
            drain_on_sigterm(self._drain_if_useful)
        sync = _Sync(self, fit_text(door), export, shard, unchanged, ends_step and may_drain)
        if self.must_knock:
            self.must_knock, self.out_of_step = False, None
            self.engine.wiring.tell_node(Knock(sync.door))
        if sync.has_news():
            return self.engine.job.submit(sync.pending())
        quiet, job = exchanges.meeting(sync.door), self.engine.job
        return job.all_reduce(quiet, NO_DATA, NO_DATA, lambda _: unchanged, True, sync.pending)

    def _drain_if_useful(self) -> bool:
        standing = self.engine.standing
        is_useful = bool(self.used_doors) and not standing.withdrawn
        if is_useful:
            standing.drain()
        return is_useful or standing.has_drained


class _Sync:
    def __init__(
        self,
        custody: Custody,
        door: str,
        export: Callable[[], object] | None,
        shard: Shard,
        unchanged: object,
        may_drain: bool,
    ) -> None:
        self._custody, self._engine, self._may_drain = custody, custody.engine, may_drain
        self.door, self._export, self._shard, self._unchanged = door, export, shard, unchanged
        # Read once, because the first exchange must be the same if another thread takes it over.
        self._had_news = self._sees_knock or self._drains

    @property
    def _sees_knock(self) -> bool:
        return self._export is not None and self.door in self._engine.waiting_doors

    @property
    def _drains(self) -> bool:
        return self._may_drain and self._engine.standing.is_draining

    def has_news(self) -> bool:
        custody = self._custody
        has_state = self._export is not None or self.door in custody.used_doors
        lacks_state = has_state and self.door not in custody.held_doors
        is_short = has_state and self._engine.standing.is_short
        return custody.newcomer or lacks_state or self._had_news or is_short

    def pending(self) -> Pending:
        return Pending(Operation(self.door), self._run, is_sync=True)

    def _run(self, party: Party) -> Steps:
        note = _HAS_NEWS if self.has_news() else b""
        quiet = None if note else exchanges.nothing_but(False)
        header, result = exchanges.header_of(self.door, note), self._unchanged
        if (yield exchanges.planned(party, self.door, header, quiet, _any_news)):
            statuses = [
                Status(*each) for each in (yield from offers.tell(self.door, self._status(), party))
            ]
            admits = any(status.sees_knock for status in statuses)
            admits = admits or (yield from self._must_wait(party, statuses))
            # A newcomer would pair its first call in a group with one from before this sync.
            if admits and not any(
                (yield from offers.tell(self.door, self._engine.is_short_handed, party))
            ):
                yield Admission(self.door)
            if party.place in (leavers := choose_leavers(self.door, statuses)):
                self._engine.drain()
                return Raised(Drained())
            if leavers:
                yield Interruption(tuple(party.ranks[place] for place in leavers))
            result = yield from self._hand_over(party, statuses)
        self._engine.acknowledge(party.view)
        return result

    def _must_wait(self, party: Party, statuses: Sequence[Status]) -> Steps:
        """For more ranks. One that drains has no time for that, even if it may not leave yet."""
        standing = self._engine.standing
        could_admit = any(status.passes_state for status in statuses)
        is_urgent = any(status.drains for status in statuses)
        if not standing.is_short or not could_admit or is_urgent:
            return False
        is_held_back = standing.is_draining and not self._may_drain
        return not any((yield from offers.tell(self.door, is_held_back, party)))

    def _status(self) -> Status:
        custody = self._custody
        passes_state, holds = self._export is not None, self.door in custody.held_doors
        used = tuple(custody.used_doors)
        holds_all = not custody.newcomer and custody.used_doors <= custody.held_doors
        news = custody.newcomer, self._sees_knock, used, self._drains, holds_all
        engine = self._engine
        awaits = engine.expects_newcomer and not engine.standing.is_hurried
        return Status(self._shard, passes_state, holds, *news, engine.standing.step, awaits)

    def _hand_over(self, party: Party, statuses: Sequence[Status]) -> Steps:
        me, chosen = party.place, choose_donors(self.door, statuses)
        donors = [donor for donor in chosen if donor is not None]
        if len(donors) < len(chosen):
            return Raised(_state_lost(party.view, statuses, chosen))
        # A first sync checks even without a taker, so that a job of one finds bad state too.
        wanted = {donor for donor, status in zip(donors, statuses, strict=True) if not status.holds}
        sources = [
            donor if donor != place and statuses[donor].passes_state else None
            for place, donor in enumerate(donors)
        ]
        parcel: Parcel | InvalidArgument | None = None
        if me in wanted and self._export is not None:
            try:
                parcel = Parcel(self._export())
            except InvalidArgument as error:
                parcel = error
        taken = yield from Handover(self.door, party, sources).run(parcel)
        if isinstance(taken, Raised):
            return taken
        self._take_custody(statuses)
        if donors[me] != me:
            self._engine.standing.step = step = statuses[donors[me]].step
            self._custody.next_step = step + 1
        return taken[0] if taken else self._unchanged

    def _take_custody(self, statuses: Sequence[Status]) -> None:
        custody = self._custody
        custody.newcomer = False
        custody.used_doors.update(*(status.used_doors for status in statuses))
        if any(status.passes_state for status in statuses):
            custody.used_doors.add(self.door)
            custody.held_doors.add(self.door)
            self._engine.wiring.tell_node(Stateful())


def _any_news(notes: tuple[bytes, ...]) -> Move:
    return exchanges.nothing_but(any(notes))


def _state_lost(view: View, statuses: Sequence[Status], donors: Sequence[int | None]) -> StateLost:
    places = [place for place, donor in enumerate(donors) if donor is None]
    shard = statuses[places[0]].shard
    what = "the job's state" if shard is None else f"the state of shard {shard!r}"
    return StateLost(
        f"no living rank holds {what}, which {name_ranks(view.ranks[p] for p in places)} must "
        "have to go on. Start the job again from a checkpoint."
    )


def check_shard(shard: object) -> Shard:
    parts = shard if isinstance(shard, tuple) else (shard,)
    if shard is None or all(isinstance(part, str | int) for part in parts):
        try:
            checked: Shard = msgpack.unpackb(msgpack.packb(shard), use_list=False)
        except (OverflowError, ValueError):
            pass
        else:
            return checked
    raise InvalidArgument(f"shard must be an int, a string or a tuple of them; got {shard!r}")
