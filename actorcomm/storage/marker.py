"""Tells which processes see the same folder, whatever they call it."""

import errno
import os
import secrets
import shutil
from pathlib import Path

from actorcomm.storage import files


class Marker:
    """A hidden folder, in which the first to come leaves a random name for its disk.

    All who compare their disks use one `token`, and a new one each time, since a copy of the folder
    holds a copy of the marker. Markers of other `purpose`s are left alone.
    """

    def __init__(self, folder: Path, purpose: str, token: str) -> None:
        self._prefix = f".actorcomm-{purpose}-"
        self.path = folder / (self._prefix + token)

    def identify(self) -> str:
        """The disk's name. It makes the folder, and removes earlier markers."""
        files.make_folder(folder := self.path.parent)
        for name in os.listdir(folder):
            if name.startswith(self._prefix) and name != self.path.name:
                shutil.rmtree(folder / name, ignore_errors=True)
        own, first = self.path / (name := secrets.token_hex(8)), self.path / "first"
        (own / name).mkdir(parents=True)
        try:
            own.rename(first)  # Unlike a link or a lock, it is atomic wherever a checkpoint is.
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            shutil.rmtree(own)
        return min(os.listdir(first), default=name)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
