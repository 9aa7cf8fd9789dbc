"""Runs a node's tree on a thread of its own, and watches it from the node's loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from actorcomm.actors import NodeDown, NodeUp, Ref, Supervisor, inspection, policy, run
from actorcomm.actors.inbox import soon
from actorcomm.actors.slot import DEFAULT_SHUTDOWN_S
from actorcomm.cluster.mesh import Mesh
from actorcomm.node.job import Job

CHECK_S = 0.25
LAST_TASKS_S = 1.0  # for what the actors have left on their loop


class TopEnded(Exception):
    """The top supervisor has failed with a text as its reason."""


class TreeThread:
    """`ended` says whether every child stopped in good order, or raises why the tree failed."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, top: Supervisor) -> None:
        self.top = top
        self.ended: concurrent.futures.Future[bool] = concurrent.futures.Future()
        self.ended.set_running_or_notify_cancel()
        self._stopping = asyncio.Event()
        self._has_begun = threading.Event()
        self._is_killed = False  # by the node itself
        self._is_over = asyncio.Event()  # This and the pings are of the node's loop.
        self._pings: set[asyncio.Event] = set()

    def start(self, on_end: Callable[[], None]) -> None:
        """It returns once the top supervisor has begun to start."""
        here = asyncio.get_running_loop()

        def note_end() -> None:
            for event in (self._is_over, *self._pings):  # Its loop may close without an answer.
                event.set()
            on_end()

        self.ended.add_done_callback(lambda _: soon(here, note_end))
        self._thread = threading.Thread(
            target=run, args=[self._live()], name="actorcomm tree", daemon=True
        )
        self._thread.start()
        self._has_begun.wait()

    def kill(self) -> None:
        self._is_killed = True
        self.top.myself().kill()

    async def is_blocked(self, seconds: float) -> bool:
        answered, here = asyncio.Event(), asyncio.get_running_loop()
        soon(self.loop, soon, here, answered.set)
        self._pings.add(answered)
        try:
            return not (self.ended.done() or await _within(seconds, answered))
        finally:
            self._pings.remove(answered)

    def describe_block(self) -> str:
        actor = inspection.name_running_actor(self.top)
        return f"{'something' if actor is None else f'actor {actor!r}'} blocks the tree's loop"

    async def stop(self) -> str | None:
        """In reverse order. Returns why it could not, since shutdown times need the tree's loop."""
        soon(self.loop, self._stopping.set)
        while not await _within(CHECK_S, self._is_over):
            if await self.is_blocked(patience := self._longest_shutdown()):
                return f"{self.describe_block()}, and did not let it stop in {patience:g} s"
        return None

    def join(self) -> bool:
        """Whether nothing of the tree runs any more."""
        self._thread.join(LAST_TASKS_S if self.ended.done() else 0)
        return not self._thread.is_alive()

    def _longest_shutdown(self) -> float:
        children = (slot.child for _, slot in inspection.walk(self.top._cell))
        times = [child.shutdown or 0 for child in children if child.actor is not Job]
        return max([DEFAULT_SHUTDOWN_S, *times])

    async def _live(self) -> None:
        self.loop = asyncio.get_running_loop()
        try:
            self.ended.set_result(await self._serve())
        except BaseException as error:
            self.ended.set_exception(error)

    async def _serve(self) -> bool:
        over = asyncio.create_task(self._run_top())
        stopping = asyncio.create_task(self._stopping.wait())
        self.loop.call_soon(self._has_begun.set)
        await asyncio.wait([over, stopping], return_when=asyncio.FIRST_COMPLETED)
        slots = inspection.walk(top := self.top._cell)
        cells = [slot.cell for _, slot in slots if slot.cell and slot.child.shutdown != 0]
        top.ask_to_stop()
        await over
        if not (policy.is_orderly(reason := await top.ended()) or self._is_killed):
            how = "was killed" if reason == "killed" else f"stopped with the reason {reason!r}"
            raise TopEnded(f"its top supervisor {how}")
        return all(cell.reason is None or policy.is_orderly(cell.reason) for cell in cells)

    async def _run_top(self) -> None:
        async with self.top:
            await self.top.wait()


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class MeshFromTree:
    """The node's `Remote` for the tree's loop, since the mesh runs on the node's own."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def lookup(self, node: str, path: str) -> Ref[Any]:
        return self._mesh.lookup(node, path)

    def watch_node(
        self, node: str, notify: Callable[[NodeUp | NodeDown], None]
    ) -> Callable[[], None]:
        mesh, here, is_wanted = self._mesh, asyncio.get_running_loop(), True
        mesh.peer(node)  # A bad name must raise in the actor that gave it.
        ends: list[Callable[[], None]] = []

        def deliver(news: NodeUp | NodeDown) -> None:
            if is_wanted:
                notify(news)

        def end() -> None:
            nonlocal is_wanted
            is_wanted = False
            soon(mesh.loop, lambda: ends[0]())

        soon(mesh.loop, lambda: ends.append(mesh.watch_node(node, partial(soon, here, deliver))))
        return end
