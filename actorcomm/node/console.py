"""The node's output: its own notices, and each rank's lines under that rank's number."""

import contextlib
import logging
import os
import queue
import re
import select
import threading
import time
from collections.abc import Callable
from typing import IO

MAX_LINE_BYTES = 64 * 1024
MAX_UNWRITTEN_NOTICES = 10_000  # Past this they are dropped: the job matters more than its log.
NOTICE_PATIENCE_S = 0.05
STRAGGLER_S = 1.0
STDOUT, STDERR = 1, 2

_LINE = re.compile(rb"([^\r\n]*)(\r\n|\n|\r)")
_CLEAR_LINE = b"\r\x1b[K"


def start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


class Console:
    """Writes whole lines. On a terminal, a line that ends in a carriage return is redrawn.

    Only its own threads write, so a reader that pauses holds up the ranks that print, and never
    the node.
    """

    def __init__(self) -> None:
        self._writing = threading.Lock()
        self._terminals = {fd for fd in (STDOUT, STDERR) if os.isatty(fd)}
        self._bar = b""  # the line at the foot of the terminal
        self._bar_owner = (STDOUT, b"")
        self._relays: list[threading.Thread] = []
        self._notices: queue.Queue[tuple[str, threading.Event]] = queue.Queue(MAX_UNWRITTEN_NOTICES)
        self._last_notice = threading.Event()
        self._last_notice.set()
        start_thread(self._write_notices)

    def say(self, text: str) -> None:
        """Waits until written, unless output is stuck, so a cause stands above its effects."""
        keeping_up, written = self._last_notice.is_set(), threading.Event()
        with contextlib.suppress(queue.Full):
            self._notices.put_nowait((text, written))
            self._last_notice = written
            written.wait(NOTICE_PATIENCE_S if keeping_up else 0)

    def relay(self, pipe: IO[bytes], fd: int, rank: int) -> threading.Thread:
        """Copy a rank's pipe, on a thread that ends when the pipe does."""
        thread = start_thread(self._copy, pipe, fd, f"[{rank}] ".encode())
        self._relays = [*filter(threading.Thread.is_alive, self._relays), thread]
        return thread

    def drain(self, patient: bool) -> None:
        """Write what is left. If `patient`, wait for a slow reader for as long as it takes."""
        deadline = time.monotonic() + STRAGGLER_S
        while not self._last_notice.is_set() or any(map(threading.Thread.is_alive, self._relays)):
            # With nothing being written, a pipe is open only because a rank's child has escaped.
            if time.monotonic() > deadline:
                return
            time.sleep(0.002)
            if patient and self._writing.locked():
                deadline = time.monotonic() + STRAGGLER_S
        if self._bar:
            self._write(*self._bar_owner, [(self._bar.removeprefix(self._bar_owner[1]), b"\n")])

    def _write_notices(self) -> None:
        while True:
            text, written = self._notices.get()
            lines = text.encode(errors="replace").split(b"\n")
            self._write(STDERR, b"[node] ", [(line, b"\n") for line in lines])
            written.set()

    def _copy(self, pipe: IO[bytes], fd: int, prefix: bytes) -> None:
        rest = b""
        with pipe:
            while chunk := os.read(pipe.fileno(), MAX_LINE_BYTES):
                text = rest + chunk
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                lines, rest = _LINE.findall(text[:end]), text[end:]
                if len(rest) >= MAX_LINE_BYTES:
                    lines, rest = [*lines, (rest, b"\n")], b""
                self._write(fd, prefix, lines)
        if rest:
            self._write(fd, prefix, [(rest, b"\n")])

    def _write(self, fd: int, prefix: bytes, lines: list[tuple[bytes, bytes]]) -> None:
        # A bar that begins each update with a carriage return leaves an empty line before it.
        lines = [(line, end) for line, end in lines if line or end != b"\r"]
        with self._writing:
            if fd not in self._terminals:
                _write_all(fd, b"".join(prefix + line + b"\n" for line, _ in lines))
                return
            data = _CLEAR_LINE if self._bar else b""
            for line, end in lines:
                if end == b"\r":
                    self._bar, self._bar_owner = prefix + line, (fd, prefix)
                    continue
                data += prefix + line + b"\n"
                if self._bar_owner == (fd, prefix):
                    self._bar = b""
            _write_all(fd, data + self._bar)


class ConsoleLog(logging.Handler):
    """Shows what the actors' runtime logs: its warnings and errors, and each restart."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def install(self) -> None:
        log = logging.getLogger("actorcomm")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO or str(record.msg).startswith("restarting"):
            self._console.say(self.format(record))


def _write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return  # Whoever read our output has gone.
