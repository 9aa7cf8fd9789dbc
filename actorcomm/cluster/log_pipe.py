"""How a rank's log records reach a node that writes JSON: over a pipe that no print goes to."""

import contextlib
import logging
import os

import msgspec

LOG_PIPE_VARIABLE = "ACTORCOMM_LOG_PIPE"
MAX_TEXT_BYTES = 64 * 1024
MAX_RECORD_BYTES = 8 * MAX_TEXT_BYTES  # JSON may take six bytes for one.
MAX_NAME_BYTES = 256


class Record(msgspec.Struct, frozen=True):
    """It does not say whose it is. The node knows that from the pipe."""

    text: str
    level: str | None = None
    logger: str | None = None

    @classmethod
    def of(cls, record: logging.LogRecord, text: str) -> "Record":
        names = (_cut(name, MAX_NAME_BYTES) for name in (record.levelname, record.name))
        return cls(_cut(text, MAX_TEXT_BYTES), *names)


def describe_pipe(fd: int) -> str:
    """With its inode, since a wrapper may close the pipe, and its number then go to a file."""
    status = os.fstat(fd)
    return f"{fd}:{status.st_dev}:{status.st_ino}"


def send_records_to_node() -> None:
    """Those that Python would print for want of a handler, so the user's own set-up wins."""
    described = os.environ.get(LOG_PIPE_VARIABLE)
    if described and logging.lastResort is not None and type(logging.lastResort) is not _ToNode:
        logging.lastResort = _ToNode(described, logging.lastResort)


class _ToNode(logging.Handler):
    def __init__(self, described: str, usual: logging.Handler) -> None:
        super().__init__(usual.level)
        self._described, self._usual = described, usual

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # The usual handler then reports a bad record.
            if describe_pipe(fd := int(self._described.partition(":")[0])) == self._described:
                with open(fd, "wb", closefd=False) as pipe:
                    pipe.write(msgspec.json.encode(Record.of(record, self.format(record))) + b"\n")
                return
        self._usual.handle(record)


def _cut(text: str, limit: int) -> str:
    """In the middle, since a traceback ends with its cause."""
    data = text.encode(errors="backslashreplace")
    if len(data) > limit:
        data = data[: limit // 2] + b" [...] " + data[-limit // 2 :]
    return data.decode(errors="ignore")
