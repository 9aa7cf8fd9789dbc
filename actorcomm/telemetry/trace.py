"""Trace events on their way between nodes, and the Chrome JSON file that Perfetto opens."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import msgspec
from msgspec import Struct

from actorcomm.errors import InvalidArgument
from actorcomm.telemetry.ring import RECORD_BYTES, Event, Kind, read_events

MAX_FILE_BYTES = 512 << 20  # Past this, only failures are added.
NOTICES, STEPS, RECOVERIES = 0, 1, 2  # No thread of a rank has these numbers.

Entry = dict[str, Any]
Mark = tuple[float, str]
ToOwn = Callable[[float], float]  # from a node's clock to the writer's


class Chunk(Struct, frozen=True):
    """Of one process."""

    rank: int
    incarnation: int
    pid: int
    records: bytes = b""
    lost: int = 0
    marks: list[Mark] = []

    def emptied(self) -> Self:
        lost = self.lost + len(self.records) // RECORD_BYTES
        return msgspec.structs.replace(self, records=b"", lost=lost)


class Batch(Struct, frozen=True):
    began: float  # when the node took the call, on its own clock
    ended: float
    chunks: list[Chunk]
    profiles: list[str]  # that its ranks are in


class TraceFile:
    """It is whole JSON after each write, so even a killed node leaves one that opens."""

    def __init__(self, path: str, say: Callable[[str], None]) -> None:
        self._path, self._say, self._origin = path, say, time.monotonic()
        try:
            self._fd = _create(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InvalidArgument(
                f"cannot write the trace to {path!r} ({cause}); name a file in a folder that exists"
            ) from None
        self._size, self._is_full, self._messages = 0, False, 0
        self._processes: dict[tuple[int, int, int], int] = {}
        self._threads: set[tuple[int, int]] = set()
        self._append([_name("process", 0, 0, "job")])

    def write(self, chunks: Iterable[Chunk], to_own: ToOwn, notices: Iterable[Mark]) -> None:
        entries = [_mark(0, self._us(at), text) | {"s": "g"} for at, text in notices]
        self._append([*entries, *(e for chunk in chunks for e in self._entries(chunk, to_own))])
        if self._size > MAX_FILE_BYTES and not self._is_full:
            self._is_full = True
            self._say(f"the trace has reached {MAX_FILE_BYTES >> 20} MiB; only failures follow")

    def close(self) -> None:
        os.close(self._fd)

    def _append(self, entries: list[Entry]) -> None:
        if not entries:
            return
        text = b",\n".join(map(msgspec.json.encode, entries))
        data, end = (b",\n" if self._size else b"[") + text, b"]\n"
        try:
            if os.pwrite(self._fd, data + end, self._size) < len(data + end):
                raise OSError(0, "the disk is full")
            self._size += len(data)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.pwrite(self._fd, end, self._size)
                os.ftruncate(self._fd, self._size + len(end))
            if not self._is_full:
                self._is_full = True
                self._say(f"the trace in {self._path!r} ends here: {error.strerror}")

    def _us(self, moment: float) -> float:
        return round((moment - self._origin) * 1e6, 3)

    def _entries(self, chunk: Chunk, to_own: ToOwn) -> Iterator[Entry]:
        if (key := (chunk.rank, chunk.incarnation, chunk.pid)) not in self._processes:
            pid = self._processes[key] = len(self._processes) + 1
            again = f", restart {chunk.incarnation}" * bool(chunk.incarnation)
            yield _name("process", pid, 0, f"rank {chunk.rank}{again}")
            order = {"sort_index": 1 + chunk.rank}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": order}
        pid = self._processes[key]
        yield from (_mark(pid, self._us(to_own(at)), text) for at, text in chunk.marks)
        if chunk.lost and not self._is_full:
            text = f"{chunk.lost:,} events came too fast, and are missing before this"
            yield _mark(pid, self._us(time.monotonic()), text) | {"cat": "notice"}
        for event in read_events(chunk.records):
            if event.kind is Kind.RECOVERY or not self._is_full:
                yield from self._span(event, pid, chunk.pid, to_own)

    def _span(self, event: Event, pid: int, main_thread: int, to_own: ToOwn) -> Iterator[Entry]:
        began, ended = self._us(to_own(event.began)), self._us(to_own(event.ended))
        entry = {"name": event.name, "cat": event.kind.name.lower(), "pid": pid, "ts": began}
        if event.kind is Kind.MESSAGE:  # They overlap, so each gets a line of its own.
            self._messages += 1
            entry |= {"id": self._messages, "tid": main_thread}
            yield from (entry | {"ph": "b"}, entry | {"ph": "e", "ts": ended})
            return
        tid, title = _OWN_TRACKS.get(event.kind) or (event.thread, _title(event, main_thread))
        if (pid, tid) not in self._threads:
            self._threads.add((pid, tid))
            yield _name("thread", pid, tid, title)
        yield entry | {"ph": "X", "tid": tid, "dur": round(ended - began, 3)}


_OWN_TRACKS = {Kind.STEP: (STEPS, "steps"), Kind.RECOVERY: (RECOVERIES, "recoveries")}


def _create(path: str) -> int:
    """Nodes that share a disk may all write this name. Each has a whole file of its own."""
    if os.path.exists(path) and not os.path.isfile(path):
        if os.path.samefile(path, os.devnull):
            return os.open(path, os.O_WRONLY)
        raise OSError(errno.EINVAL, "it is no regular file")
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".trace-{secrets.token_hex(8)}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        os.replace(draft, target)
    except OSError:
        os.close(fd)
        os.unlink(draft)
        raise
    return fd


def _title(first: Event, main_thread: int) -> str:
    if first.thread == main_thread or first.kind in (Kind.COMPUTE, Kind.BLOCKED):
        return "program"
    return "compressor" if first.kind is Kind.ENCODE else "communicator"


def _name(what: str, pid: int, tid: int, name: str) -> Entry:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _mark(pid: int, at: float, text: str) -> Entry:
    name, kind = text.encode(errors="replace").decode(), "failure" if pid else "notice"
    return {"ph": "i", "s": "p", "name": name, "cat": kind, "pid": pid, "tid": NOTICES, "ts": at}
