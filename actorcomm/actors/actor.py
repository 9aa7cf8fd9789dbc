"""The class that users derive their actors from."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from actorcomm.actors import ties
from actorcomm.actors.belongings import Reply, Timer
from actorcomm.actors.cell import Cell
from actorcomm.actors.local import ref_to
from actorcomm.actors.ref import Ref
from actorcomm.actors.remote import Remote
from actorcomm.actors.signals import Reason
from actorcomm.actors.ties import Monitor
from actorcomm.errors import InvalidArgument, Refuse, require_number

if TYPE_CHECKING:
    import typing_extensions

    from actorcomm.actors.slot import Status
    from actorcomm.actors.supervisor import Supervisor

    # With a default, a plain `Actor` passes a strict check. Only the checkers need this module.
    Message = typing_extensions.TypeVar("Message", default=Any)
else:
    Message = TypeVar("Message")
Other = TypeVar("Other")


class Actor(Generic[Message]):
    """The base of your own actors. Each handles one message at a time, in the order of arrival.

    A restart builds a new instance from the same arguments, with an empty mailbox. Its methods
    work from `on_start` on, and only on its own loop. Its private names begin with `_ac_`, so
    that all others are free for a subclass.
    """

    trap_exits = False
    """Whether the end of a linked actor comes as an `Exit` message, and does not end this one."""

    _ac_has_children = False
    _ac_cell: Cell  # Set once __init__ has returned, so that a subclass need not call ours.

    async def on_start(self) -> None:
        """Run before the first message. Raising fails the start, and `on_stop` is not called."""

    async def handle(self, message: Message) -> Any:
        """Answer a call, or act on a cast. Raising anything but `Refuse` crashes the actor."""
        raise Refuse(f"{type(self).__name__} handles no messages")

    async def on_stop(self, reason: Reason) -> None:
        """Run at the end, unless killed. `reason` is "normal", "shutdown" or the exception."""

    def stop(self, reason: str = "normal") -> None:
        """Exit once the current message has been handled.

        Only "normal", "shutdown" and "shutdown: why" are no failure.
        """
        if not isinstance(reason, str):
            raise InvalidArgument(f"reason must be text; to fail with {reason!r}, raise it")
        self._ac_running().stop_after_message(reason)

    def myself(self) -> Ref[Message]:
        """A reference to this actor."""
        return ref_to(self._ac_running())

    def supervisor(self) -> Supervisor:
        """This actor's own supervisor."""
        if (supervisor := self._ac_running().supervisor) is None:
            raise InvalidArgument("the top supervisor has none above it")
        return supervisor

    @overload
    def lookup(self, name: str) -> Ref[Any]: ...
    @overload
    def lookup(self, name: str, kind: type[Actor[Other]]) -> Ref[Other]: ...
    def lookup(self, name: str, kind: type[Actor[Any]] | None = None) -> Ref[Any]:
        """Refer to a child of the nearest supervisor that has it, or to "name@node".

        `kind` is that actor's class, from which a type checker learns its messages.
        """
        if not isinstance(name, str):
            raise InvalidArgument(f"an actor's name must be text; got {name!r}")
        if "@" in name:
            path, _, node = name.partition("@")
            return self._ac_remote().lookup(node, path)
        for supervisor in self._ac_scopes():
            if supervisor._knows(name.partition("/")[0]):
                return supervisor[name]
        raise InvalidArgument(f"no supervisor above {self._ac_cell.title!r} has a child {name!r}")

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """Run `work` beside the mailbox. It ends with the actor, and crashes it by raising."""
        return self._ac_running().spawn(work)

    def spawn_link(self, actor: Actor[Other]) -> Ref[Other]:
        """Run an actor that has no name and is never restarted, linked before its first step."""
        if not isinstance(actor, Actor) or hasattr(actor, "_ac_cell"):
            raise InvalidArgument(f"spawn_link needs a new instance of an Actor; got {actor!r}")
        cell = self._ac_running()
        spawned = Cell(type(actor).__name__, actor, self._ac_scopes()[0])
        ties.link(cell, ref_to(cell), ref := ref_to(spawned))
        if cell.reason is not None:
            spawned.kill()
        return ref

    def link(self, ref: Ref[Any]) -> None:
        """If either ends for any reason but "normal", so does the other, unless it traps exits."""
        ties.link(cell := self._ac_running(), ref_to(cell), _require_ref(ref))

    def unlink(self, ref: Ref[Any]) -> None:
        """Undo a `link`, if there is one."""
        ties.unlink(self._ac_running(), _require_ref(ref))

    def monitor(self, ref: Ref[Any]) -> Monitor:
        """Get one `Down` when the actor's present life ends."""
        return ties.monitor(self._ac_running(), _require_ref(ref))

    def monitor_node(self, node: str) -> Monitor:
        """Get `NodeUp` or `NodeDown` for that node now, and at every change."""
        cell = self._ac_running()
        cell.own(monitor := Monitor(cell, self._ac_remote().watch_node(node, cell.mailbox.put)))
        return monitor

    def send_after(self, seconds: float, message: Message) -> Timer:
        """Send this actor a message later. The timer ends with the actor."""
        return Timer(self._ac_running(), message, require_number("seconds", seconds, 0), False)

    def send_every(self, seconds: float, message: Message) -> Timer:
        """Send it again and again. A tick is skipped while the last one is still queued."""
        interval = require_number("seconds", seconds, 0, above=True)
        return Timer(self._ac_running(), message, interval, True)

    def continue_with(self, message: Message) -> None:
        """Handle this next, ahead of the mailbox. From `on_start`, it holds up no start."""
        self._ac_running().mailbox.put_first(message)

    def defer(self) -> Reply:
        """Leave the current call open, whatever `handle` returns. For a cast, it answers nobody."""
        if (cell := self._ac_running()).task is not asyncio.current_task():
            raise InvalidArgument("defer() works only in handle(); pass its Reply to the task")
        answer, cell.answering = cell.answering, None
        return Reply(cell, answer)

    def checkpoint(self, state: object) -> None:
        """Have the supervisor keep a deep copy, which `restore` gives this child's next life."""
        if (cell := self._ac_running()).reason is None:  # A killed handler may run on.
            self._ac_keeper()._slots[cell.name].checkpoint = (copy.deepcopy(state),)

    def restore(self, default: Any = None) -> Any:
        """A deep copy of the last checkpoint, or `default` if there is none."""
        slot = self._ac_keeper()._slots.get(self._ac_cell.name)
        return copy.deepcopy(slot.checkpoint[0]) if slot and slot.checkpoint else default

    def mailbox_depth(self) -> int:
        """How many messages wait behind the current one."""
        return len(self._ac_running().mailbox.queue)

    def _ac_running(self) -> Cell:
        if not hasattr(self, "_ac_cell"):
            raise InvalidArgument(
                f"this {type(self).__name__} has not started: list it as a Child of a "
                "Supervisor, and move such calls from __init__ to on_start"
            )
        return self._ac_cell

    def _ac_keeper(self) -> Supervisor:
        if not self._ac_running().path:
            raise InvalidArgument("only a supervisor's child is restarted, and has checkpoints")
        return Actor.supervisor(self)  # A subclass may have an attribute of that name.

    def _ac_scopes(self) -> list[Supervisor]:
        """The supervisors in which it looks names up, the nearest first."""
        supervisor = self._ac_running().supervisor
        return [] if supervisor is None else supervisor._ac_scopes()

    def _ac_remote(self) -> Remote:
        remote = next(filter(None, (scope._nodes for scope in self._ac_scopes())), None)
        if remote is None:
            raise InvalidArgument(
                "this tree is in no node, so it knows no others. Run it with `actorcomm node`, "
                "or get a reference from `async with actorcomm.attach(address)`."
            )
        return remote

    # A supervisor overrides these.

    def _ac_on_exit(self) -> None:
        """Run after every exit, a kill too."""

    def _ac_child_cell(self, name: str) -> Cell | None:
        return None

    def _ac_keeps_alive(self, path: Sequence[str]) -> bool:
        """Whether that actor below this one is running, or may be about to be restarted."""
        return not path and self._ac_cell.reason is None

    def _ac_status_below(self) -> tuple[int, tuple[Status, ...]]:
        """Its dead letters, and its children."""
        return 0, ()

    def _ac_bury(self, to: str, message: object, reason: Reason) -> None:
        if self._ac_cell.supervisor is not None:
            self._ac_cell.supervisor._ac_bury(to, message, reason)


def _require_ref(ref: object) -> Ref[Any]:
    if not isinstance(ref, Ref):
        raise InvalidArgument(f"it needs a reference, such as self.lookup(name); got {ref!r}")
    return ref


Builder = Callable[..., Actor[Any]]
