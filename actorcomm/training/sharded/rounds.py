"""ZeRO's traffic. In a *round*, each member says what it needs, and all serve all of that.

Any round matches any other. So ranks may run layers in different orders, or have different numbers
of micro-batches, and one that is done takes rounds until all are.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import BYTE, Array, DType, working_float
from actorcomm.comm import exchanges, offers
from actorcomm.comm.channel import Channel
from actorcomm.comm.exchanges import pattern_of
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Raised, Steps, Task
from actorcomm.errors import MembershipChanged
from actorcomm.schedules.pattern import Kind
from actorcomm.training.sharded.shards import Shards
from actorcomm.training.sharded.units import Unit
from actorcomm.transports.base import Move

SIGNATURE = "a trainer's round of ZeRO"


class Served(NamedTuple):
    gathered: dict[int, Array]  # the units that this member has asked for, whole and flat
    all_are_done: bool


class Rounds:
    """Of one layout. `slots` has each shard's holders, and units go by their place in `units`."""

    def __init__(
        self,
        channel: Channel,
        units: Sequence[Unit],
        slots: Sequence[tuple[int, ...]],
        shards: Shards,
        on_gpu: bool,
        wire: DType | None,
    ) -> None:
        self.units, self.slots, self._members = units, slots, channel.ranks
        self._channel, self._shards, self._on_gpu, self._wire = channel, shards, on_gpu, wire
        self._slot_of = {holders[0]: slot for slot, holders in enumerate(slots)}
        self.own_slot = self._slot_of.get(channel.standing.member.rank)

    def empty(self, size: int, dtype: DType) -> Array:
        form = (size,), dtype
        return sides.empty(*form, True) if self._on_gpu else self._channel.pool.empty(*form)

    def shard(self, number: int, slot: int | None) -> slice:
        return slice(0, 0) if slot is None else self.units[number].shard(slot, len(self.slots))

    def start(
        self,
        totals: dict[int, Array],
        wanted: Collection[int] = (),
        offered: Mapping[int, Array] | None = None,
        is_done: bool = False,
    ) -> Operation[Served]:
        """This member's shard of the sum of what is `offered` is added to `totals`."""
        return self._submit(partial(self._round, totals, wanted, offered or {}, is_done))

    def pass_on(self, totals: Mapping[int, Array]) -> Operation[dict[tuple[int, int], Array]]:
        """Give each shard's other holders its gradient. The result is by unit and slot."""
        return self._submit(partial(self._pass_on, totals))

    def _submit(self, procedure: Any) -> Operation[Any]:
        def checked(party: Party) -> Steps:
            if party.ranks != self._members:  # A sync of the user's has acknowledged a loss.
                yield exchanges.fixed(party, SIGNATURE, exchanges.nothing_but(None))
                gone = set(self._members).difference(party.ranks)
                return Raised(MembershipChanged(SIGNATURE, dict.fromkeys(gone, "is gone")))
            return (yield from procedure(party))

        operation = self._channel.submit(Pending(Operation(SIGNATURE), checked, None))
        operation._seen = True
        return operation

    def _round(
        self,
        totals: dict[int, Array],
        wanted: Collection[int],
        offered: Mapping[int, Array],
        is_done: bool,
        party: Party,
    ) -> Steps:
        for number in wanted:
            self._shards.vault.prefetch(piece.weights for piece, _ in self._own_pieces(number))
        told = yield from offers.tell(SIGNATURE, ([*wanted], [*offered], is_done), party)
        gathered, sums = {}, {}
        for number in sorted({number for asked, _, _ in told for number in asked}):
            whole = yield from self._gather(number, party)
            gathered.update({number: whole} if number in wanted else {})
        for number in sorted({number for _, given, _ in told for number in given}):
            sums[number] = yield from self._reduce(number, offered.get(number), party)
        for number, shard in sums.items():  # Only now, since a broken link starts it again.
            if number in totals:
                totals[number] += shard
            else:
                totals[number] = shard
        return Served(gathered, all(done for _, _, done in told))

    def _own_pieces(self, number: int) -> list[tuple[Any, slice]]:
        parts = self.units[number].parts(self.shard(number, self.own_slot))
        return [(self._shards.piece(name, start), within) for name, start, _, within in parts]

    def _counts(self, number: int, dtype: DType, party: Party) -> tuple[int, ...]:
        shards = (self.shard(number, self._slot_of.get(rank)) for rank in party.ranks)
        return tuple((shard.stop - shard.start) * dtype.itemsize for shard in shards)

    def _gather(self, number: int, party: Party) -> Steps:
        unit, pieces = self.units[number], self._own_pieces(number)
        counts = self._counts(number, unit.dtype, party)
        if len(pieces) == 1:
            own = sides.convert(pieces[0][0].weights, gpu=self._on_gpu)
        else:
            own = self.empty(counts[party.place] // unit.dtype.itemsize, unit.dtype)
            for piece, within in pieces:
                sides.copy(own[within], piece.weights)
        whole = self.empty(unit.size, unit.dtype)
        pattern = pattern_of(Kind.ALL_GATHER, counts, BYTE)
        move = Move(pattern, sides.flat_bytes(whole), (sides.flat_bytes(own),))
        yield exchanges.fixed(party, f"{SIGNATURE}, gathering {number}", move)
        self._shards.vault.release((piece.weights for piece, _ in pieces), are_changed=False)
        return whole

    def _reduce(self, number: int, gradient: Array | None, party: Party) -> Steps:
        unit = self.units[number]
        real = working_float(unit.dtype)
        dtype = real if self._wire is None else self._wire
        if gradient is None:
            (gradient := self.empty(unit.size, dtype)).fill(0)
        counts = self._counts(number, dtype, party)
        own = self.empty(counts[party.place] // dtype.itemsize, dtype)
        pattern = pattern_of(Kind.REDUCE_SCATTER, counts, dtype, "sum")
        move = Move(pattern, own, (sides.convert(gradient, dtype),))
        yield exchanges.fixed(party, f"{SIGNATURE}, reducing {number}", move)
        return sides.convert(own, real, self._shards.vault.on_gpu)

    def _pass_on(self, totals: Mapping[int, Array], party: Party) -> Steps:
        takers = () if self.own_slot is None else self.slots[self.own_slot][1:]
        taken, on_gpu = {}, self._shards.vault.on_gpu
        for number in sorted(totals):
            packed = values.pack(totals[number], "a gradient")
            parts = [packed if rank in takers else values.NOTHING for rank in party.ranks]
            dealing = Task(SIGNATURE, partial(offers.deal, SIGNATURE, parts, None))
            for rank, shard in zip(party.ranks, (yield from dealing.procedure(party)), strict=True):
                if shard is not None:
                    taken[number, self._slot_of[rank]] = sides.convert(shard, gpu=on_gpu)
        return taken
