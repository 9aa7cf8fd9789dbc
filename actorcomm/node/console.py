"""The node's output: its own notices, and each rank's lines under that rank's number."""

import contextlib
import logging
import os
import queue
import re
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

import msgspec
from msgspec.structs import replace

from actorcomm.cluster.log_pipe import MAX_RECORD_BYTES, Record
from actorcomm.node.log_lines import STDERR, STDOUT, Line, Lines, LogFormat, split
from actorcomm.node.notices import NOTICES, Notices
from actorcomm.protocol.messages import Member

MAX_LINE_BYTES = 64 * 1024
MAX_UNWRITTEN_NOTICES = 10_000  # Past this they are dropped: the job matters more than its log.
NOTICE_PATIENCE_S = 0.05
STRAGGLER_S = 1.0

_LINE = re.compile(rb"([^\r\n]*)(\r\n|\n|\r)")
_CLEAR_LINE = b"\r\x1b[K"


def start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


class Console:
    """Writes whole lines. On a terminal, text that ends in a carriage return is redrawn.

    Only its own threads write, so a reader that pauses holds up the ranks that print, and never
    the node.
    """

    def __init__(
        self, node: str = "", log_format: LogFormat = "text", log_dir: str | None = None
    ) -> None:
        self._node, self.is_json = node, log_format == "json"
        self._writing = threading.Lock()
        self._outlets = {STDOUT: STDOUT, STDERR: STDERR}
        self._terminals = {fd for fd in self._outlets if os.isatty(fd) and not self.is_json}
        self._bar = b""  # the line at the foot of the terminal
        self._bar_owner = Lines(None, STDOUT, ())
        self._relays: list[threading.Thread] = []
        self._own_relays: list[threading.Thread] = []
        self._started: set[int] = set()
        self._notices: queue.Queue[tuple[Lines, threading.Event]] = queue.Queue(
            MAX_UNWRITTEN_NOTICES
        )
        self._last_notice = threading.Event()
        self._last_notice.set()
        self._for_handlers = Notices()
        self._files = None
        if log_dir is not None:
            from actorcomm.node.log_files import LogFiles  # Its imports would delay every job.

            self._files = LogFiles(log_dir, node, self.warn)
        start_thread(self._write_notices)

    def say(self, text: str, level: int = logging.INFO) -> None:
        """A notice, which the handlers of its logger get too."""
        self.show(text, logging.getLevelName(level), NOTICES)
        self._for_handlers.publish(text, level)

    def warn(self, text: str) -> None:
        self.say(text, logging.WARNING)

    def show(self, text: str, level: str, logger: str) -> None:
        """Waits until written, unless output is stuck, so a cause stands above its effects."""
        record = Lines(None, STDERR, split(text), level, logger)
        keeping_up, written = self._last_notice.is_set(), threading.Event()
        self._file(record, None, may_wait=False)
        with contextlib.suppress(queue.Full):
            self._notices.put_nowait((record, written))
            self._last_notice = written
            written.wait(NOTICE_PATIENCE_S if keeping_up else 0)

    def note_start(self, member: Member, pid: int) -> None:
        """In the rank's file, between one process's lines and the next's."""
        again = " again" if member.incarnation or member.rank in self._started else ""
        self._started.add(member.rank)
        text = f"rank {member.rank} starts{again}: incarnation {member.incarnation}, pid {pid}"
        self._file(Lines(None, STDERR, split(text), "INFO", NOTICES), member, may_wait=False)

    def relay(self, pipe: IO[bytes], fd: int, member: Member) -> threading.Thread:
        """Copy a rank's pipe, on a thread that ends when the pipe does."""
        return self._follow(start_thread(self._copy, pipe, fd, member))

    def relay_records(self, pipe: IO[bytes], member: Member) -> None:
        self._follow(start_thread(self._copy_records, pipe, member))

    def capture(self) -> None:
        """With JSON, whatever else this process prints comes through here too, as an actor may."""
        for fd in (STDOUT, STDERR) if self.is_json else ():
            reading, writing = os.pipe()
            with self._writing:
                self._outlets[fd] = os.dup(fd)
                os.dup2(writing, fd)
            os.close(writing)
            self._own_relays.append(start_thread(self._copy, os.fdopen(reading, "rb"), fd, None))

    def release(self, patient: bool) -> None:
        """End `capture`. What it has caught is written by the next `drain`."""
        if self._own_relays:
            for stream in filter(None, (sys.stdout, sys.stderr)) if patient else ():
                with contextlib.suppress(ValueError):  # An actor has closed it.
                    stream.flush()
            for fd, outlet in self._outlets.items():
                os.dup2(outlet, fd)
            while self._own_relays:
                self._follow(self._own_relays.pop())

    def drain(self, patient: bool) -> None:
        """Write what is left. If `patient`, wait for a slow reader for as long as it takes."""
        self._drain_output(patient)
        if self._files is not None:
            self._files.drain()
            if self._files.has_lost_lines:  # It may have said so just now.
                self._drain_output(patient)
        self._for_handlers.drain(STRAGGLER_S)

    def _drain_output(self, patient: bool) -> None:
        deadline = time.monotonic() + STRAGGLER_S
        while not self._last_notice.is_set() or any(map(threading.Thread.is_alive, self._relays)):
            # With nothing being written, a pipe is open only because a rank's child has escaped.
            if time.monotonic() > deadline:
                return
            time.sleep(0.002)
            if patient and (self._writing.locked() or (self._files and self._files.is_holding_up)):
                deadline = time.monotonic() + STRAGGLER_S
        if self._bar:
            owner = self._bar_owner
            self._write(replace(owner, lines=[(self._bar.removeprefix(owner.prefix), b"\n")]))

    def _follow(self, relay: threading.Thread) -> threading.Thread:
        self._relays = [*filter(threading.Thread.is_alive, self._relays), relay]
        return relay

    def _write_notices(self) -> None:
        while True:
            record, written = self._notices.get()
            self._write(record)
            written.set()

    def _copy(self, pipe: IO[bytes], fd: int, member: Member | None) -> None:
        rest = b""
        with pipe:
            while chunk := os.read(pipe.fileno(), MAX_LINE_BYTES):
                text = rest + chunk
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                lines: list[Line] = _LINE.findall(text[:end])
                if len(rest := text[end:]) >= MAX_LINE_BYTES:
                    lines, rest = [*lines, (rest, b"\n")], b""
                # A bar that begins each update with a carriage return leaves an empty line.
                self._pass_on(Lines(member, fd, [each for each in lines if each != (b"", b"\r")]))
        if rest:
            self._pass_on(Lines(member, fd, [(rest, b"\n")]))

    def _copy_records(self, pipe: IO[bytes], member: Member) -> None:
        with pipe:
            while line := pipe.readline(MAX_RECORD_BYTES):
                try:
                    record = msgspec.json.decode(line, type=Record)
                except (msgspec.DecodeError, UnicodeError):  # Two processes have written at once.
                    record = Record(line.decode(errors="backslashreplace").rstrip())
                self._pass_on(
                    Lines(member, STDERR, split(record.text), record.level, record.logger)
                )

    def _pass_on(self, lines: Lines) -> None:
        self._file(lines, lines.member, may_wait=True)
        self._write(lines)

    def _file(self, lines: Lines, owner: Member | None, may_wait: bool) -> None:
        if self._files is not None and lines.lines:
            data = lines.as_json(self._node) if self.is_json else lines.as_text(timed=True)
            self._files.add(None if owner is None else owner.rank, data, may_wait)

    def _write(self, lines: Lines) -> None:
        with self._writing:
            outlet = self._outlets[lines.fd]
            if lines.fd not in self._terminals:
                _write_all(outlet, lines.as_json(self._node) if self.is_json else lines.as_text())
                return
            data = _CLEAR_LINE if self._bar else b""
            for line, end in lines.lines:
                if end == b"\r":
                    self._bar, self._bar_owner = lines.prefix + line, lines
                    continue
                data += lines.prefix + line + b"\n"
                if (self._bar_owner.fd, self._bar_owner.prefix) == (lines.fd, lines.prefix):
                    self._bar = b""
            _write_all(outlet, data + self._bar)


class ConsoleLog(logging.Handler):
    """Shows what the actors' runtime logs: its warnings and errors, and each restart."""

    def __init__(self, console: Console, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._console = console

    def install(self) -> None:
        log = logging.getLogger("actorcomm")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False
        if self._console.is_json:  # Other loggers' records would lose their level as prints.
            logging.lastResort = ConsoleLog(self._console, logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        is_wanted = record.levelno > logging.INFO or str(record.msg).startswith("restarting")
        if is_wanted and not Notices.has_published(record):
            try:
                self._console.show(self.format(record), record.levelname, record.name)
            except Exception:
                self.handleError(record)


def _write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return  # Whoever read our output has gone.
