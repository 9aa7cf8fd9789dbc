"""A logger that writes one TensorBoard run, whichever rank leads."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actorcomm.errors import Unavailable, install_command
from actorcomm.storage import as_folder

_PREFIX = "events.out.tfevents."


class TensorBoard:
    """A logger for a trainer's `log=`. All ranks name one folder, and only the leader touches it.

    TensorBoard reads a run's files in the order of their names and never goes back to one, so each
    leader starts a file that sorts last. Each call has reached the system when it returns.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = as_folder("TensorBoard's folder", path)
        try:
            # Its EventFileWriter would name the file by this host's clock, and write in a thread.
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise Unavailable(
                f"TensorBoard needs the tensorboard package ({error}); run "
                f"{install_command('metrics')}"
            ) from error
        self._event, self._writer = Event, RecordWriter
        self._start = SessionLog(status=SessionLog.START)
        self._file: Path | None = None
        self._hides_from: int | None = None  # for the next file

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._folder)!r})"

    def __call__(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": each} for name, each in scalars.items()]
        event = self._event(wall_time=time.time(), step=step, summary={"value": values})
        # No reader gets past a torn record, so after a failure there is another file.
        file, self._file = self._file or self._begin_file(), None
        self._append(file, event)
        self._file = file

    def rewind(self, step: int) -> None:
        """The next call hides what the run has so far from `step` on."""
        earlier, self._file = self._hides_from, None
        self._hides_from = step if earlier is None else min(step, earlier)

    def _begin_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        found = (re.match(rf"{re.escape(_PREFIX)}(\d+)", name) for name in os.listdir(self._folder))
        number = max([int(time.time()), *(int(each[1]) + 1 for each in found if each)])
        file = self._folder / f"{_PREFIX}{number:010d}.actorcomm"
        events = [self._event(wall_time=time.time(), file_version="brain.Event:2")]
        if (step := self._hides_from) is not None:
            # The reader ignores a run's first start, and the earlier files may have none.
            events += [self._event(wall_time=time.time(), step=step, session_log=self._start)] * 2
        file.touch(exist_ok=False)
        try:
            self._append(file, *events)
        except OSError:
            file.unlink(missing_ok=True)
            raise
        self._hides_from = None
        return file

    def _append(self, file: Path, *events: Any) -> None:
        """Closing is what shows it to the other hosts of a network file system."""
        with open(file, "r+b") as opened:
            opened.seek(0, os.SEEK_END)
            for event in events:
                self._writer(opened).write(event.SerializeToString())
