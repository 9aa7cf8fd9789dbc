"""The node's output: its own notices, and each rank's lines under that rank's number."""

import os
import re
import select
import threading
from typing import IO

MAX_LINE_BYTES = 64 * 1024
STDOUT, STDERR = 1, 2

_LINE = re.compile(rb"([^\r\n]*)(\r\n|\n|\r)")
_CLEAR_LINE = b"\r\x1b[K"


class Console:
    """Writes whole lines. On a terminal, a line that ends in a carriage return is redrawn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._terminals = {fd for fd in (STDOUT, STDERR) if os.isatty(fd)}
        self._redrawn: tuple[int, bytes] | None = None  # the bar at the foot of the terminal

    def say(self, text: str) -> None:
        self._write(STDERR, b"[node] ", [(text.encode(errors="replace"), b"\n")])

    def relay(self, pipe: IO[bytes], fd: int, rank: int) -> None:
        """Copy a rank's pipe until it closes. This blocks, and so holds back only that rank."""
        prefix, rest = f"[{rank}] ".encode(), b""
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
        if not lines:
            return
        with self._lock:
            if fd not in self._terminals:
                _write_all(fd, b"".join(prefix + line + b"\n" for line, _ in lines))
                return
            data = _CLEAR_LINE if self._redrawn else b""
            for line, end in lines:
                if end == b"\r":
                    self._redrawn = (fd, prefix + line)
                else:
                    data += prefix + line + b"\n"
                    if (
                        self._redrawn
                        and self._redrawn[0] == fd
                        and self._redrawn[1].startswith(prefix)
                    ):
                        self._redrawn = None
            _write_all(fd, data + (self._redrawn[1] if self._redrawn else b""))

    def close(self) -> None:
        with self._lock:
            if self._redrawn:
                _write_all(self._redrawn[0], b"\n")
                self._redrawn = None


def _write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return  # Whoever read our output has gone, and the job is worth more than its log.
