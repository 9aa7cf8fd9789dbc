"""The class that users derive their actors from."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actorcomm.errors import InvalidArgument, Refuse

if TYPE_CHECKING:
    from actorcomm.actors.cell import Cell, Reason
    from actorcomm.actors.ref import Ref

Message = TypeVar("Message")


class Actor(Generic[Message]):
    """Handles one message at a time, in the order of arrival.

    A restart builds a new instance from the same arguments, with an empty mailbox.
    """

    _cell: Cell  # Set once __init__ has returned, so that a subclass need not call ours.

    async def on_start(self) -> None:
        """Run before the first message. Raising fails the start, and `on_stop` is not called."""

    async def handle(self, message: Message) -> Any:
        """Answer a call, or act on a cast. Raising anything but `Refuse` crashes the actor."""
        raise Refuse(f"{type(self).__name__} handles no messages")

    async def on_stop(self, reason: Reason) -> None:
        """Run at the end, unless killed. `reason` is "normal", "shutdown" or the exception."""

    def stop(self) -> None:
        """Exit normally once the current message has been handled."""
        self._running().stop_after_message("normal")

    def lookup(self, name: str) -> Ref[Any]:
        """Refer to a child of this actor's supervisor, or of the nearest one above that has it."""
        supervisor = self._running().supervisor
        while supervisor is not None:
            if name in supervisor:
                return supervisor[name]
            supervisor = supervisor._cell.supervisor
        raise InvalidArgument(f"no supervisor above {self._cell.name!r} has a child {name!r}")

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """Run `work` beside the mailbox. It ends with the actor, and crashes it by raising."""
        return self._running().spawn(work)

    def _running(self) -> Cell:
        if not hasattr(self, "_cell"):
            raise InvalidArgument(
                f"this {type(self).__name__} has not started: list it as a Child of a "
                "Supervisor, and move such calls from __init__ to on_start"
            )
        return self._cell

    def _on_exit(self) -> None:
        """Run after every exit, a kill too."""
