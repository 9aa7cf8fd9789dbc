"""Says where in the user's code the ranks of a stuck job stand."""

import asyncio
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FrameType

from actorcomm.errors import name_ranks
from actorcomm.testing.loop import VirtualLoop
from actorcomm.testing.process import Process

MAX_PLACES = 8
MAX_NAMED_RANKS = 16
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(asyncio.__file__) + os.sep,
    threading.__file__,
)


def describe(processes: Iterable[Process]) -> str:
    frames, ranks_at = sys._current_frames(), defaultdict(list)
    for process in processes:
        frame = frames.get(process.main.thread.ident or 0) if process.main else None
        state = "frozen" if process.owner.is_stopped else "waiting"
        ranks_at[f"{state} {_place(frame)}"].append(process.member.rank)
    lines = []
    for place, ranks in list(ranks_at.items())[:MAX_PLACES]:
        more = ", ..." if len(ranks) > MAX_NAMED_RANKS else ""
        lines.append(f"{name_ranks(ranks[:MAX_NAMED_RANKS])}{more}: {place}")
    return "\n".join(lines)


def _place(innermost: FrameType | None) -> str:
    for frame in _frames(innermost):
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"in {frame.f_code.co_name} at {frame.f_code.co_filename}:{frame.f_lineno}"
    return "to start, connect or leave"


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the inside out, through the task that an idle loop is running to its end."""
    while frame is not None:
        if frame.f_code is VirtualLoop.run_until_complete.__code__:
            awaited, inside = frame.f_locals["future"].get_coro(), []
            while getattr(awaited, "cr_frame", None) is not None:
                inside.append(awaited.cr_frame)
                awaited = awaited.cr_await
            yield from reversed(inside)
        yield frame
        frame = frame.f_back
