"""Starts a group's operations, and runs a small one in the caller's thread if its peers are there.

One that has to wait joins the queue where it stands.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.loops import DONE
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import (
    Direct,
    Finish,
    Party,
    Pending,
    Reduction,
    Shortcut,
    Steps,
    Summand,
    Task,
)
from actorcomm.comm.sequencer import Sequencer
from actorcomm.errors import ActorcommError
from actorcomm.schedules.pattern import Pattern
from actorcomm.transports.base import Exchange, Move, Transport
from actorcomm.transports.shm import ALGORITHM

MAX_SHORTCUTS = 1024


class Channel(Sequencer):
    def all_reduce(
        self,
        reduction: Reduction,
        source: Array,
        target: Array | None,
        finish: Finish | None = None,
        strict: bool = False,
        pending: Callable[[], Pending] | None = None,
    ) -> Operation[Any]:
        """As `start`, in less time. A `strict` one needs all members.

        `pending` builds the operation for the queue, if it may take more than this one exchange.
        """
        if not self._queue:
            with self._driver:
                transport, party = self._is_direct and self._transport, self._party
                if transport and party and not self._queue and not (strict and self.standing.lost):
                    began, header = self._now(), reduction.header
                    try:
                        if direct := party.directs.get(header) or self._bind_sum(reduction):
                            attempt, count, sent = direct
                            if target is None:
                                target = self.pool.empty(reduction.shape, reduction.dtype)
                            if attempt(target, source) == DONE:
                                value = target if finish is None else finish(target)
                                count(began)
                                name = reduction.signature
                                return Operation(name, value, party.ranks, sent, ALGORITHM)
                        if transport.in_progress:
                            summand = Summand(reduction, source, target, finish)
                            return self._hand_over(_summing(summand, strict, pending), began)
                    except BaseException as error:
                        summand = Summand(reduction, source, target, finish)
                        self._rescue(error, transport, partial(_summing, summand, strict, pending))
                        raise
        return self.submit(_summing(Summand(reduction, source, target, finish), strict, pending))

    def repeat(
        self, form: Hashable, arrays: Sequence[Array], prepare: Callable[..., Task], *arguments: Any
    ) -> Operation[Any] | None:
        """Start a call as the last one of its form went, if it can. `prepare` makes its task."""
        if self._queue or (party := self._party) is None or form not in party.shortcuts:
            return None
        with self._driver:
            transport, shortcut = self._is_direct and self._transport, party.shortcuts.get(form)
            if not (transport and shortcut) or self._queue or self._party is not party:
                return None
            name, header, pattern, shape, dtype, finish, sent, spread = shortcut
            target, sources, began = NO_DATA, [*arrays] * spread, self._now()

            def resumed() -> Task:
                """The transport stands inside this very move, which the task might not repeat."""
                task, move = prepare(*arguments), Move(pattern, target, sources, finish)

                def begin(now: Party) -> Exchange:
                    fresh = task.begin(now)
                    return Exchange(header, move, fresh.plan) if now is party else fresh

                return task._replace(begin=begin)

            try:
                target = self.pool.empty(shape, dtype)
                direct = party.directs.get(header) or self._bind(name, header, pattern, sent)
                if direct and direct[0](target, *sources) == DONE:
                    value = target if finish is None else finish(target)
                    direct[1](began)
                    return Operation(name, value, party.ranks, sent, ALGORITHM)
                del party.shortcuts[form]
                task = resumed()
                return self._attempt(task, transport, party, form, arrays, began)
            except BaseException as error:
                self._rescue(error, transport, lambda: _doing(resumed()))
                raise

    def start(
        self, task: Task, form: Hashable = None, arrays: Sequence[Array] = ()
    ) -> Operation[Any]:
        """Start an operation, and finish it here if possible.

        Calls of one `form` differ only in what their `arrays` hold.
        """
        if not self._queue and this_rank.gpu is None:  # Only workers touch the GPU.
            with self._driver:
                transport, party = self._is_direct and self._transport, self._party
                is_safe = task.needs == () or not self.standing.lost
                if transport and party and not self._queue and is_safe:
                    try:
                        began = self._now()
                        if operation := self._attempt(task, transport, party, form, arrays, began):
                            return operation
                    except BaseException as error:
                        self._rescue(error, transport, partial(_doing, task))
                        raise
        return self.submit(_doing(task))

    def _attempt(
        self,
        task: Task,
        transport: Transport,
        party: Party,
        form: Hashable,
        arrays: Sequence[Array],
        began: float,
    ) -> Operation[Any] | None:
        if (outcome := transport.attempt(exchange := task.begin(party))) is None:
            return self._hand_over(_doing(task), began) if transport.in_progress else None
        (pattern, target, sources, finish, _), sent, algorithm, _, _ = outcome
        spread = len(sources) // len(arrays) if arrays and outcome.move is exchange.move else 0
        # A source that had to be converted is not the caller's array.
        if spread and all(map(operator.is_, sources, [*arrays] * spread)):
            if len(party.shortcuts) >= MAX_SHORTCUTS:
                party.shortcuts.clear()
            how = exchange.header, pattern, target.shape, target.dtype, finish, sent, spread
            party.shortcuts[form] = Shortcut(task.name, *how)
        value = target if finish is None else finish(target)
        self._meter.direct_counter(task.name, algorithm, sent, transport)(began)
        return Operation(task.name, value, party.ranks, sent, algorithm)

    def _bind_sum(self, reduction: Reduction) -> Direct | None:
        assert self._party is not None
        sent = reduction.pattern.nbytes if len(self._party.ranks) > 1 else 0
        return self._bind(reduction.signature, reduction.header, reduction.pattern, sent)

    def _bind(self, name: str, header: bytes, pattern: Pattern, sent: int) -> Direct | None:
        """None if it is too large for the caller's thread."""
        transport, party = self._transport, self._party
        assert transport is not None
        assert party is not None
        if (attempt := transport.bind(header, pattern)) is None:
            return None
        if len(party.directs) >= MAX_SHORTCUTS:
            party.directs.clear()
        count = self._meter.direct_counter(name, ALGORITHM, sent, transport)
        return party.directs.setdefault(header, (attempt, count, sent))

    def _hand_over(self, pending: Pending, began: float) -> Operation[Any]:
        pending.began = began
        self._meter.count_attempt(began)
        return self._adopt(pending)

    def _rescue(
        self, error: BaseException, transport: Transport, pending: Callable[[], Pending]
    ) -> None:
        """Ctrl-C, most likely. If peers have seen the call, it has to go on."""
        if isinstance(error, MemoryError | ActorcommError):
            self._give_up(error)
        elif transport.in_progress and not self._queue:
            self._adopt(pending())._seen = True
        self.wiring.wake_communicator(self)


def _doing(task: Task) -> Pending:
    return Pending(Operation(task.name), task.procedure, task.needs)


def _summing(summand: Summand, strict: bool, instead: Callable[[], Pending] | None) -> Pending:
    if instead is not None:
        return instead()

    def procedure(party: Party) -> Steps:
        return (yield exchanges.fixed(party, signature, exchanges.move_of(party, summand)))

    signature = summand.reduction.signature
    return Pending(Operation(signature), procedure, None if strict else (), summand=summand)
