"""The files of `--log-dir`: a folder for the node, with its own file and one for each rank."""

import contextlib
import fcntl
import hashlib
import io
import itertools
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path
from urllib.parse import quote

MAX_FILE_BYTES = 64 << 20
OLDER_FILES = 3
MAX_UNWRITTEN_BYTES = 16 << 20
DISK_PATIENCE_S = 1.0
MAX_NAME = 200


class LogFiles:
    """Only its own thread touches the disk, so one that hangs costs lines, and never the job."""

    def __init__(self, root: str, node: str, warn: Callable[[str], None]) -> None:
        self._root, self._node, self._warn = Path(root).absolute(), node, warn
        self._folder: Path | None = None
        self._files: dict[int | None, _File] = {}
        self._queue: queue.SimpleQueue[tuple[int | None, bytes]] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._unwritten, self._is_stuck = 0, False
        self._first_loss = threading.Lock()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def is_holding_up(self) -> bool:
        return self._unwritten >= MAX_UNWRITTEN_BYTES and not self._is_stuck

    @property
    def has_lost_lines(self) -> bool:
        return self._first_loss.locked()

    def add(self, rank: int | None, data: bytes, may_wait: bool) -> None:
        """To that rank's file, or the node's. What may not wait has room that ranks cannot fill."""
        limit = MAX_UNWRITTEN_BYTES * (1 if may_wait else 2)
        with self._progress:
            patience = DISK_PATIENCE_S if may_wait and not self._is_stuck else 0
            if self._progress.wait_for(lambda: self._unwritten < limit, patience):
                self._unwritten += len(data)
                self._queue.put((rank, data))
                return
            self._is_stuck = True
        self._note_loss("the disk does not keep up")

    def drain(self) -> None:
        """For as long as the disk gets on."""
        with self._progress:
            while self._unwritten and not self._is_stuck:
                self._is_stuck = not self._progress.wait(DISK_PATIENCE_S)
        if self._is_stuck:
            self._note_loss("the disk does not keep up")

    def _write(self) -> None:
        while True:
            rank, data = self._queue.get()
            try:
                text = data.decode(errors="surrogateescape")
                self._file_of(rank).emit(logging.makeLogRecord({"msg": text}))
            except (OSError, ValueError) as error:  # The locale may be unable to spell the path.
                self._note_loss(getattr(error, "strerror", None) or str(error))
            with self._progress:
                self._unwritten, self._is_stuck = self._unwritten - len(data), False
                self._progress.notify_all()

    def _file_of(self, rank: int | None) -> "_File":
        if rank not in self._files:
            self._folder = self._folder or _claim_folder(self._root, self._node)
            name = "node.log" if rank is None else f"rank-{rank}.log"
            self._files[rank] = _File(self._folder / name)
        return self._files[rank]

    def _note_loss(self, cause: str) -> None:
        if self._first_loss.acquire(blocking=False):
            self._warn(
                f"cannot write the logs in {self._root} ({cause}); the job goes on, and the "
                "files lack its lines until that is mended"
            )


class _File(RotatingFileHandler):
    terminator = ""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=MAX_FILE_BYTES, backupCount=OLDER_FILES, delay=True)

    def _open(self) -> io.TextIOWrapper:
        return open(self.baseFilename, "a", buffering=1, encoding="utf-8", errors="surrogateescape")

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        assert error is not None
        stream, self.stream = self.stream, None  # type: ignore[assignment,unused-ignore]
        with contextlib.suppress(OSError):
            if stream is not None:
                stream.close()
        raise error

    # Each write is flushed already, and Python's exit would wait in these for a disk that hangs.

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def _claim_folder(root: Path, node: str) -> Path:
    """It stays locked while this process lives, since two nodes may have been given one name."""
    name = quote(node, safe="", errors="backslashreplace")
    name = f"%2E{name[1:]}" if name.startswith(".") else name
    if len(name) > MAX_NAME:
        name = f"{name[:MAX_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    for number in itertools.count(1):
        folder = root / (name if number == 1 else f"{name}@{number}")
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):  # Any other says that this disk has no locks.
                continue
        break
    return folder
