"""Who waits for whom, so that a call that could never be answered fails at once.

Only a call that an actor's own handler awaits counts, since a spawned task blocks no mailbox.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from actorcomm.errors import CallCycle

if TYPE_CHECKING:
    from actorcomm.actors.cell import Cell
    from actorcomm.actors.mailbox import Answer

MAX_CHAIN = 32  # callers that travel with a call to another node

Chain = Sequence[tuple[str, str]]
"""The actors that wait for a call, the earliest first: each one's name and its wait's token."""

_waits: dict[Answer, Waiting] = {}


class Waiting:
    """While it is open, `caller` handles nothing. `callee` is set if that is in this process."""

    __slots__ = ("_answer", "_token", "callee", "caller")

    def __init__(self, caller: Cell, callee: Cell | None, answer: Answer | None = None) -> None:
        self.caller, self.callee, self._answer, self._token = caller, callee, answer, ""
        caller.waiting = self
        if answer is not None:
            _waits[answer] = self

    def close(self) -> None:
        self.caller.waiting = None
        if self._answer is not None:
            del _waits[self._answer]

    @property
    def token(self) -> str:
        self._token = self._token or os.urandom(8).hex()
        return self._token

    def is_on_mailbox(self) -> bool:
        """A call that has been answered, or deferred, does not wait for its callee's handler."""
        answer, callee = self._answer, self.callee
        return callee is not None and not (
            answer and (answer.done() or answer in callee.belongings)
        )


def check_local(caller: Cell, callee: Cell) -> None:
    if callee is caller:
        raise CallCycle([caller.title] * 2)
    path = [callee]
    while (waiting := path[-1].waiting) is not None and waiting.is_on_mailbox():
        assert waiting.callee is not None
        if waiting.callee is caller:
            raise CallCycle([cell.title for cell in (caller, *path, caller)])
        if waiting.callee in path:  # A circle further on, through a supervisor, ends by a timeout.
            return
        path.append(waiting.callee)
    if waiting is not None and waiting.callee is None:  # That one waits for another node.
        local = ((cell.title, "") for cell in (caller, *path[:-1]))
        check_remote([*reversed(_callers_of(caller, "")), *local], path[-1])


def chain_of(caller: Cell | None, node: str) -> Chain:
    """For a call to another node. An `Answer` that came from one has a `chain` of its own."""
    if caller is None or caller.waiting is None:
        return ()
    chain = [(f"{caller.title}@{node}", caller.waiting.token), *_callers_of(caller, f"@{node}")]
    return chain[:MAX_CHAIN][::-1]


def _callers_of(cell: Cell, suffix: str) -> list[tuple[str, str]]:
    """Those that wait for the message that it handles, the latest first."""
    chain: list[tuple[str, str]] = []
    while (answer := cell.answering) is not None and len(chain) < MAX_CHAIN:
        if (earlier := _waits.get(answer)) is None:
            return [*chain, *reversed(getattr(answer, "chain", ()))]
        cell = earlier.caller
        chain.append((cell.title + suffix, earlier.token))
    return chain


def check_remote(chain: Chain, callee: Cell) -> None:
    if callee.waiting is not None:
        for place, (name, token) in enumerate(chain):
            if token == callee.waiting.token:
                raise CallCycle([*(name for name, _ in chain[place:]), name])
