"""One attempt at a step under ZeRO: each unit's gradient leaves, and is freed, once it is whole."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from actorcomm.arrays import kernels, sums
from actorcomm.arrays.dtypes import Array, working_float
from actorcomm.comm.operation import Operation
from actorcomm.errors import MembershipChanged
from actorcomm.rank.communicator import Communicator
from actorcomm.training.memory import Churn
from actorcomm.training.replica import Context, Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sharded.rounds import Rounds, Served
from actorcomm.training.sharded.scheme import Pass, Totals
from actorcomm.training.sharded.shards import label_of
from actorcomm.training.streams import WriteOrder, alone_on_the_gpu
from actorcomm.training.tally import Tally
from actorcomm.training.touched import agree

MAX_LEAVING = 1  # units whose gradients are on their way while backward fills the next


class Scattering(Pass):
    """At stage 1, gradients add up on this rank until its last micro-batch."""

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        rounds: Rounds,
        stage: int,
        surround: Callable[["Scattering"], Context] | None,
    ) -> None:
        self._comm, self._replica, self.rounds = comm, replica, rounds
        self._is_eager, self._surround = stage > 1, surround
        self._trained = replica.trained().keys()
        self.unit_of = {n: at for at, unit in enumerate(rounds.units) for n in unit.stretches}
        self._sums: dict[int, tuple[Array, set[str]]] = {}  # and the names that are in each
        self._awaited: dict[int, set[str]] = {}  # in this micro-batch
        self._totals: dict[int, Array] = {}
        self._used: set[str] = set()
        self._leaving: deque[Operation[Served]] = deque()
        self._churn = Churn(stage, replica.on_gpu)
        self._sends, self._writing = False, WriteOrder(replica.on_gpu)

    def computing(self) -> Context:
        return contextlib.nullcontext() if self._surround is None else self._surround(self)

    def ask_for(self, numbers: Collection[int]) -> Operation[Served]:
        return self.rounds.start(self._totals, wanted=numbers)

    def await_(self, operation: Operation[Served]) -> Mapping[int, Array] | None:
        """From inside the user's code, where a loss must not raise."""
        try:
            return operation.wait().gathered
        except MembershipChanged:
            self.is_void = True
            return None

    def begin(self, weight: float, whole_weight: float | None) -> None:
        self._sends, self._awaited = self._is_eager or whole_weight is not None, {}

    def add(self, name: str, values: Array, factor: float, part: float, is_final: bool) -> None:
        if self.is_void:
            return
        unit = self.rounds.units[number := self.unit_of[name]]
        if number not in self._sums:
            self._sums[number] = self.rounds.empty(unit.size, working_float(unit.dtype)), set()
        flat, filled = self._sums[number]
        own = flat[unit.stretches[name]].reshape(values.shape)
        with self._writing():
            sums.add_scaled(own, values, factor, is_first=name not in filled)
        filled.add(name)
        self._churn.count(values.nbytes)
        self._used.add(name)
        if self._sends and is_final:
            if number not in self._awaited:
                self._awaited[number] = unit.stretches.keys() & self._trained
            self._awaited[number].discard(name)
            if not self._awaited[number]:
                self._send(number)

    def end(self) -> None:
        for number in sorted(self._sums) if self._sends and not self.is_void else ():
            self._send(number)

    def start_over(self) -> None:
        self.is_void = True

    def finish(self) -> Waits[None]:
        self._sums.clear()
        while not (yield from outcome(self.rounds.start(self._totals, is_done=True))).all_are_done:
            pass
        while self._leaving:  # They are done, but one may have raised.
            self._leaving.popleft().wait()

    def reduce(self) -> Waits[Totals]:
        comm, rounds, buffers = self._comm, self.rounds, self._replica.buffers
        own = {(number, rounds.own_slot): total for number, total in self._totals.items()}
        has_copies = any(len(holders) > 1 for holders in rounds.slots)
        passing = rounds.pass_on(self._totals) if has_copies else None
        tally = Tally({}, list(self._trained), buffers.names)
        touched = yield from agree(comm, tally, self._used, buffers)
        gradients = self._by_label(own, used := set(touched.used))
        with alone_on_the_gpu():
            squares = kernels.sum_of_squares(gradients.values()) if gradients else 0.0
        copies = self._by_label({} if passing is None else passing.wait(), used)
        self._totals = {}
        return Totals(gradients | copies, squares, touched)

    def _by_label(self, shards: Mapping[Any, Array], used: set[str]) -> dict[str, Array]:
        rounds = self.rounds
        return {
            label_of(name, start): total[within]
            for (number, slot), total in shards.items()
            for name, start, _, within in rounds.units[number].parts(rounds.shard(number, slot))
            if name in used
        }

    def _send(self, number: int) -> None:
        flat, filled = self._sums.pop(number)
        with self._writing():
            for name, stretch in self.rounds.units[number].stretches.items():
                if name not in filled:
                    flat[stretch].fill(0)
        self._leaving.append(self.rounds.start(self._totals, offered={number: flat}))
        # At stage 1 a wait would count as this rank's own time, and mislead the balancing.
        while len(self._leaving) > (MAX_LEAVING if self._is_eager else math.inf):
            self.await_(self._leaving.popleft())
