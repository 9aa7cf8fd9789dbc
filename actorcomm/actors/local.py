"""References to actors in this process."""

from __future__ import annotations

import asyncio
import contextlib
from asyncio import _get_running_loop
from collections.abc import Hashable, Iterator
from typing import Any

from actorcomm.actors import cycles
from actorcomm.actors.cell import Cell, is_undead, living, undead
from actorcomm.actors.crossing import Withdraw
from actorcomm.actors.inbox import on_loop, soon
from actorcomm.actors.mailbox import CLOSED, Receipt
from actorcomm.actors.ref import Message, Ref
from actorcomm.actors.signals import Reason
from actorcomm.actors.ties import End, Tie
from actorcomm.errors import ActorDied, MailboxFull

CRASHES_PER_MESSAGE = 3
MAILBOX_FULL = "mailbox full"


class LocalRef(Ref[Message]):
    __slots__ = ("_mailbox", "path", "root")

    def __init__(self, root: Cell, path: tuple[str, ...]) -> None:
        super().__init__("/".join(path) or root.name, root.loop)
        self.root, self.path = root, path
        self._mailbox = CLOSED  # as last found

    def cast(self, message: Message) -> None:
        # The usual case is spelled out, since calls would take most of its time.
        mailbox = self._mailbox
        if _get_running_loop() is self._loop and len(mailbox.queue) < mailbox.limit and not undead:
            mailbox.queue.append((message, None))
            if mailbox.idle is not None:
                mailbox.wake()
        elif is_undead():
            on_loop(self._loop, self._bury, message, "its sender had been killed")
        elif _get_running_loop() is not self._loop:
            soon(self._loop, self.deliver, message, None)
        elif (cell := self.find()) is not None and cell.mailbox.is_full:
            raise MailboxFull(
                f"actor {self.name!r} has {cell.mailbox.limit:,} messages waiting, which is its "
                "limit. Use `await send()` or call() in place of cast(), so that the sender waits."
            )
        else:
            self.deliver(message, None)

    def find(self) -> Cell | None:
        """The actor's present life."""
        if (cell := self._mailbox.owner) is None:
            cell = self.root.mailbox.owner
            for name in self.path:
                cell = cell and cell.actor._ac_child_cell(name)
            self._mailbox = CLOSED if cell is None else cell.mailbox
        return cell

    def deliver(
        self, message: Message, receipt: Receipt | None, beyond_limit: bool = False
    ) -> None:
        """A cast for a sender that is not here to take an error."""
        if (cell := self.find()) is not None and (beyond_limit or not cell.mailbox.is_full):
            cell.mailbox.put(message, receipt)
            return
        if receipt is not None:
            receipt.close()
        self._bury(message, "noproc" if cell is None else MAILBOX_FULL)

    @property
    def _identity(self) -> Hashable:
        return self.root, self.path

    def _offer(self, message: Message) -> asyncio.Future[None] | None:
        return self._require().mailbox.offer(message)

    def _request(
        self, message: Message, answer: asyncio.Future[Any], caller: Cell | None
    ) -> Withdraw | None:
        cell = self._mailbox.owner or self._require()
        if caller is not None:
            cycles.check_local(caller, cell)
            cycles.Waiting(caller, cell, answer)
        mailbox = cell.mailbox
        if len(queue := mailbox.queue) >= mailbox.limit:
            return mailbox.park(answer, message, answer)
        queue.append((message, answer))
        if mailbox.idle is not None:
            mailbox.wake()
        return None

    @contextlib.contextmanager
    def _waiting_for(self, room: asyncio.Future[None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(room.cancel)
            if (sender := living.get(asyncio.current_task())) is not None:
                cycles.check_local(sender, cell := self._require())
                stack.callback(cycles.Waiting(sender, cell, room).close)
            yield

    def _kill(self) -> None:
        if (cell := self.find()) is not None:
            cell.kill()

    def _tie(self, near: End, linked: Ref[Any] | None) -> End:
        far = Tie(self._loop, linked)
        far.other = near
        if self._loop.is_closed():
            near.exited("noproc")
        on_loop(self._loop, lambda: far.fasten(self.find()))
        return far

    def _require_loop(self) -> None:
        if self.root.reason is not None:
            raise ActorDied(self.name, "noproc", delivered=False)
        super()._require_loop()

    def _require(self) -> Cell:
        if (cell := self._mailbox.owner or self.find()) is None:
            raise ActorDied(self.name, "noproc", delivered=False)
        return cell

    def _bury(self, message: Message, reason: Reason) -> None:
        """With the lowest supervisor on the way to the actor that is running."""
        cell = self.root
        for name in self.path[:-1]:
            if (child := cell.actor._ac_child_cell(name)) is None:
                break
            cell = child
        cell.actor._ac_bury(self.name, message, reason)


def ref_to(cell: Cell) -> LocalRef[Any]:
    return LocalRef(cell.root, cell.path)


async def call_until_answered(ref: Ref[Any], message: object) -> Any:
    """Call again after each restart. Handling the message twice must be harmless.

    Kills are retried for as long as the actor is restarted. A message that keeps crashing its
    actor is given up on.
    """
    assert isinstance(ref, LocalRef)
    crashes = 0
    while True:
        try:
            return await ref.call(message, timeout=None)
        except ActorDied as died:
            crashes += died.delivered and died.reason != "killed"
            if crashes == CRASHES_PER_MESSAGE or not ref.root.actor._ac_keeps_alive(ref.path):
                raise
            if died.reason == "noproc":
                await asyncio.sleep(0.001)
