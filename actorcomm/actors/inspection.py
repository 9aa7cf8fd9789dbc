"""Describes a live tree in plain values, for an operator.

Any thread may do it, also while an actor blocks the tree's loop. Only `renew` needs that loop.
"""

import asyncio
import difflib
import linecache
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any

from actorcomm.actors.cell import Cell
from actorcomm.actors.ref import Ref
from actorcomm.actors.slot import Slot
from actorcomm.actors.supervisor import Supervisor
from actorcomm.errors import InvalidArgument, Refuse

MAX_CHARACTERS = 300  # of a name or a line
MAX_ACTORS = 1000
MAX_FRAMES = 30  # the innermost ones
MAX_TASKS = 20  # of one actor
MAX_STACK_BYTES = 128 << 10

_RUNTIME = (os.path.dirname(__file__) + os.sep, os.path.dirname(asyncio.__file__) + os.sep)
_THREAD_START = [
    vars(threading.Thread)[name].__code__ for name in ("_bootstrap", "_bootstrap_inner", "run")
]
_SENDS = (Ref.call.__code__, Ref.send.__code__)


def clip(text: str) -> str:
    text = text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 3] + "..."
    return text.encode(errors="replace").decode()


def walk(top: Cell, limit: int = MAX_ACTORS) -> Iterator[tuple[tuple[str, ...], Slot]]:
    """Level by level, so that a large pool hides none of its supervisor's other children."""
    parents = deque([top])
    while parents and limit:
        parent = parents.popleft()
        for slot in list(islice(_slots_of(parent).values(), limit)):
            limit -= 1
            yield (*parent.path, slot.child.name), slot
            if (cell := slot.cell) is not None:
                parents.append(cell)


def find(top: Supervisor, path: str, title: str = "", others: Iterable[str] = ()) -> Slot:
    """A wrong path is refused with the nearest one, of the tree's own and the `others`."""
    cell: Cell | None = top._cell
    for name in path.split("/"):
        slot = None if cell is None else _slots_of(cell).get(name)
        cell = None if slot is None else slot.cell
    if slot is None:
        known = [title + "/".join(each) for each, _ in walk(top._cell)]
        raise InvalidArgument(say_nearest(title + path, [*known, *others]))
    return slot


async def renew(top: Supervisor, path: str) -> None:
    """Stop a child in good order and start it again, alone, and without spending a restart."""
    try:
        await top._change("renew", path)
    except Refuse as refusal:
        why = "a restart of it is due already" if refusal.reason == "restarting" else refusal
        raise InvalidArgument(f"cannot restart {clip(path)!r}: {why}") from None


def say_nearest(wrong: str, known: Sequence[str], nothing: str = "nothing") -> str:
    same_name = [each for each in known if each.rpartition("/")[2] == wrong]
    nearest = same_name or difflib.get_close_matches(clip(wrong), map(clip, known), 1, 0)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else "there are none."
    return f"{nothing} is named {clip(wrong)!r}; {remedy}"


def describe_tree(top: Supervisor, limit: int = MAX_ACTORS) -> dict[str, Any]:
    """`omitted` counts the children of an entry that are past the limit."""
    root = top._cell
    state = "stopped" if root.reason is not None else "running" if root.ready else "starting"
    entries: dict[tuple[str, ...], dict[str, Any]] = {(): _entry(root.name, "", state, 0, root)}
    for path, slot in walk(root, limit):
        kind = getattr(slot.child.actor, "__name__", "")
        entries[path] = _entry(path[-1], kind, slot.state, slot.restarts, slot.cell)
        parent = entries[path[:-1]]
        parent["children"].append(entries[path])
        parent["omitted"] = max(0, parent["omitted"] - 1)
    return entries[()]


def count_restarts(top: Supervisor) -> int:
    return sum(slot.restarts for _, slot in walk(top._cell))


def describe_stacks(top: Supervisor, only: Slot | None = None) -> list[str]:
    """Where each actor is, and each thread. With `only`, that actor and those below it."""
    return cut_lines(_stacks(top, only))


def cut_lines(lines: Iterable[str]) -> list[str]:
    kept: list[str] = []
    room = MAX_STACK_BYTES
    for line in map(clip, lines):
        if (room := room - len(line.encode()) - 1) < 0:
            return [*kept, f"... cut at {MAX_STACK_BYTES >> 10} KiB; name a path for the rest"]
        kept.append(line)
    return kept


def name_running_actor(top: Supervisor) -> str | None:
    """The one whose code is on the loop at this moment."""
    for path, slot in walk(top._cell):
        if (cell := slot.cell) is not None and any(map(_is_running, _tasks_of(cell))):
            return clip("/".join(path))
    return None


def _slots_of(cell: Cell) -> dict[str, Slot]:
    return cell.actor._slots if isinstance(cell.actor, Supervisor) else {}


def _tasks_of(cell: Cell) -> list[asyncio.Task[Any]]:
    return [cell.task, *cell._subtasks]


def _is_running(task: asyncio.Task[Any]) -> bool:
    return bool(getattr(task.get_coro(), "cr_running", False))


def _entry(name: str, kind: str, state: str, restarts: int, cell: Cell | None) -> dict[str, Any]:
    return {
        "name": clip(name),
        "actor": clip(kind if cell is None else type(cell.actor).__name__),
        "state": state,
        "restarts": restarts,
        "mailbox": 0 if cell is None else len(cell.mailbox.queue),
        "dead_letters": cell.actor._buried if cell and isinstance(cell.actor, Supervisor) else 0,
        "children": [],
        "omitted": 0 if cell is None else len(_slots_of(cell)),
    }


def _stacks(top: Supervisor, only: Slot | None) -> Iterator[str]:
    threads = {ident: _outward(frame) for ident, frame in sys._current_frames().items()}
    if only is not None and only.cell is None:
        yield f"actor {only.child.name}: {only.state}"
    elif only is not None and only.cell is not None:
        yield from _actor(only.cell, threads.values())
    if (start := top._cell if only is None else only.cell) is not None:
        listed = list(walk(start, MAX_ACTORS + 1))
        for path, slot in listed[:MAX_ACTORS]:
            cell = slot.cell
            stopped = [f"actor {'/'.join(path)}: {slot.state}"]
            yield from stopped if cell is None else _actor(cell, threads.values())
        if len(listed) > MAX_ACTORS:
            yield f"... cut at {MAX_ACTORS:,} actors; name a path for the rest"
    if only is None:
        yield from _threads(threads)


def _threads(stacks: dict[int, list[FrameType]]) -> Iterator[str]:
    """All but the one that asks, the oldest first. Those at the same place are listed together."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    alike: dict[tuple[str, ...], list[str]] = {}
    for ident, frames in reversed(stacks.items()):
        if ident != threading.get_ident():
            own = [frame for frame in frames[::-1] if frame.f_code not in _THREAD_START]
            alike.setdefault(tuple(_lines(own, "  ")), []).append(names.get(ident, str(ident)))
    for lines, titles in alike.items():
        yield f"thread{'s' * (len(titles) > 1)} {', '.join(titles)}"
        yield from lines


def _actor(cell: Cell, threads: Iterable[list[FrameType]]) -> Iterator[str]:
    for place, task in enumerate(_tasks_of(cell)[: MAX_TASKS + 1]):
        frames = _frames_of(task, threads)
        callees = [frame.f_locals.get("self") for frame in frames if frame.f_code in _SENDS]
        if _is_running(task):
            doing = "running, so nothing else on its loop can"
        elif callees and isinstance(callees[0], Ref):
            doing = f"calling {callees[0].name}"
        elif place == 0 and (waiting := cell.waiting) is not None and waiting.callee is not None:
            doing = f"waiting for {waiting.callee.title}"
        else:
            doing = "idle" if place == 0 and cell.mailbox.idle is not None else "waiting"
        yield f"  a task of its own: {doing}" if place else f"actor {cell.title}: {doing}"
        own = [frame for frame in frames if not frame.f_code.co_filename.startswith(_RUNTIME)]
        yield from _lines(own, "    " if place else "  ")


def _frames_of(task: asyncio.Task[Any], threads: Iterable[list[FrameType]]) -> list[FrameType]:
    """From the outside in: along the chain of awaits, or if it is running, its thread's stack."""
    awaited: Any = task.get_coro()
    frames = []
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        frames.append(frame)
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
    for stack in threads if frames and _is_running(task) else ():
        if frames[0] in stack:
            return stack[stack.index(frames[0]) :: -1]
    return frames


def _outward(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _lines(frames: Sequence[FrameType], indent: str) -> Iterator[str]:
    if len(frames) > MAX_FRAMES:
        yield f"{indent}... {len(frames) - MAX_FRAMES} outer frames"
    for frame in frames[-MAX_FRAMES:]:
        file, line = frame.f_code.co_filename, frame.f_lineno or 0
        source = linecache.getline(file, line).strip()
        yield f"{indent}{file}:{line} in {frame.f_code.co_name}{': ' if source else ''}{source}"
