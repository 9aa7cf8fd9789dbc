"""`sync`: the boundary at which losses are acknowledged, and newcomers admitted and given state.

Each owner of state, which is the user or a trainer, has a *door* of its own. A newcomer knocks at
the door of its first sync and is let in only there, so that it always gets the state it expects.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack

from actorcomm.arrays import values
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges, offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Admission, Interruption, Party, Pending, Raised, Steps, Task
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

    def __init__(self, engine: Engine, newcomer: bool) -> None:
        self.engine = engine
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
    ) -> Operation[Any]:
        """Start a sync. Its result is the state of a peer, or `unchanged` if none was needed.

        `export` gives this rank's state, and is called only if another rank needs it. A rank
        drains only at a sync that `ends_step`.
        """
        drains = ends_step and self.engine.standing.is_draining
        sync = _Sync(self, fit_text(door), export, shard, unchanged, drains)
        if self.must_knock:
            self.must_knock, self.out_of_step = False, None
            self.engine.wiring.tell_node(Knock(sync.door))
        if sync.has_news():
            return self.engine.job.submit(sync.pending())
        quiet, job = exchanges.meeting(sync.door), self.engine.job
        return job.all_reduce(quiet, NO_DATA, NO_DATA, lambda _: unchanged, True, sync.pending)


class _Sync:
    def __init__(
        self,
        custody: Custody,
        door: str,
        export: Callable[[], object] | None,
        shard: Shard,
        unchanged: object,
        drains: bool,
    ) -> None:
        self._custody, self._engine, self._drains = custody, custody.engine, drains
        self.door, self._export, self._shard, self._unchanged = door, export, shard, unchanged
        # Read once, because the first exchange must be the same if another thread takes it over.
        self._sees_knock = export is not None and door in self._engine.waiting_doors

    def has_news(self) -> bool:
        custody = self._custody
        has_state = self._export is not None or self.door in custody.used_doors
        lacks_state = has_state and self.door not in custody.held_doors
        return custody.newcomer or lacks_state or self._sees_knock or self._drains

    def pending(self) -> Pending:
        return Pending(Operation(self.door), self._run, is_sync=True)

    def _run(self, party: Party) -> Steps:
        note = _HAS_NEWS if self.has_news() else b""
        quiet = None if note else exchanges.nothing_but(False)
        header, result = exchanges.header_of(self.door, note), self._unchanged
        if (yield exchanges.planned(party, self.door, header, quiet, _any_news)):
            statuses = [Status(*each) for each in (yield from self._publish(self._status(), party))]
            if any(status.sees_knock for status in statuses):
                self._sees_knock = False
                # A newcomer would pair its first call in a group with one from before this sync.
                if not any((yield from self._publish(self._engine.is_short_handed, party))):
                    yield Admission(self.door)
            if party.place in (leavers := choose_leavers(self.door, statuses)):
                self._engine.drain()
                return Raised(Drained())
            if leavers:
                yield Interruption()
            result = yield from self._hand_over(party, statuses)
        self._engine.acknowledge(party.view)
        return result

    def _publish(self, value: object, party: Party) -> Steps:
        packed = value if isinstance(value, values.Packed) else values.pack(value, "a status")
        return Task(self.door, partial(offers.publish, self.door, packed)).procedure(party)

    def _status(self) -> Status:
        custody = self._custody
        passes_state, holds = self._export is not None, self.door in custody.held_doors
        used = tuple(custody.used_doors)
        holds_all = not custody.newcomer and custody.used_doors <= custody.held_doors
        news = custody.newcomer, self._sees_knock, used, self._drains, holds_all
        return Status(self._shard, passes_state, holds, *news)

    def _hand_over(self, party: Party, statuses: Sequence[Status]) -> Steps:
        me, donors = party.place, choose_donors(self.door, statuses)
        if None in donors:
            return Raised(_state_lost(party.view, statuses, donors))
        # A first sync checks even without a taker, so that a job of one finds bad state too.
        wanted = {donor for donor, status in zip(donors, statuses, strict=True) if not status.holds}
        packed, complaint = values.NOTHING, ""
        if me in wanted and self._export is not None:
            try:
                if any(donor == me != place for place, donor in enumerate(donors)):
                    packed = values.pack(self._export(), "state")
                else:
                    values.outline_of(self._export(), "state")
            except InvalidArgument as error:
                complaint = f"on rank {party.ranks[me]}, {error}"
        if any(complaints := (yield from self._publish(complaint, party))):
            return Raised(InvalidArgument(next(filter(None, complaints))))
        states = yield from self._publish(packed, party)
        self._take_custody(statuses)
        donor = donors[me]
        assert donor is not None
        return states[donor] if donor != me and statuses[donor].passes_state else self._unchanged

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
