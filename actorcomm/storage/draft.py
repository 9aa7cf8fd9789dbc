"""A checkpoint in the making. Any number of processes write its parts, and any may publish it."""

import contextlib
import errno
import fcntl
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from actorcomm.errors import CheckpointError
from actorcomm.storage import files, folder, manifest, outline
from actorcomm.storage.manifest import MANIFEST, Manifest, Seal, file_of
from actorcomm.storage.reading import check_size, seal_of

log = logging.getLogger("actorcomm")

LOCK = ".actorcomm-lock"
DYING_S = 2.0  # The job goes on at once after a kill, but the lock is freed only at the very end.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Draft:
    """Until `close`, it shares the folder's lock, so that nobody takes it for a leftover.

    The kernel frees the lock of a process that dies. All of it may raise `OSError`.
    """

    def __init__(self, parent: Path, name: str, lock: "_Lock") -> None:
        self.name, self.published = name, parent / name
        self._path, self._lock = parent / (name + folder.DRAFT), lock

    @classmethod
    def begin(cls, parent: Path, view: int, step: int) -> Self:
        """It first makes room, by removing what unfinished saves have left."""
        return cls._make(parent, None, lambda: folder.new_name(parent, view, step))

    @classmethod
    def begin_or_join(cls, parent: Path, name: str) -> Self:
        """For writers that have agreed on a name, and come in any order."""
        return cls._make(parent, name + folder.DRAFT, lambda: name)

    @classmethod
    def _make(cls, parent: Path, spared: str | None, name: Callable[[], str]) -> Self:
        def leftovers() -> list[Path]:
            return [path for path in folder.leftovers(parent) if path.name != spared]

        files.make_folder(parent)
        lock = _Lock(parent)
        try:
            if lock.take(fcntl.LOCK_EX | fcntl.LOCK_NB, is_worth_a_wait=leftovers):
                for path in leftovers():
                    folder.remove(path)
            if not lock.take(fcntl.LOCK_SH) and (left := leftovers()):
                log.warning(
                    "%s has no locks, so remove %s yourself if unused", parent, left[0].name
                )
            draft = cls(parent, name(), lock)
            draft._path.mkdir(exist_ok=spared is not None)
        except BaseException:
            lock.close()
            raise
        return draft

    @classmethod
    def join(cls, parent: Path, name: str) -> Self:
        """Take part in one that another process has begun."""
        if not (parent / (name + folder.DRAFT)).is_dir():
            raise CheckpointError(
                "it does not see what was just made there, and all must share that folder; "
                "use a file system that every host mounts"
            )
        (lock := _Lock(parent)).take(fcntl.LOCK_SH)
        return cls(parent, name, lock)

    def write(
        self, part: str, value: outline.Flat, fetch: Callable[[Any], outline.Array] = np.asarray
    ) -> Seal:
        """The part is on the disk when it returns. `fetch` brings an array to the host."""
        if (file := self._path / file_of(part)).exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(file))
        files.write_tensors(file, outline.as_tensors(value, fetch))
        return seal_of(file)

    def hand_in(self, seals: Mapping[str, Seal], parts: Sequence[str]) -> dict[str, Seal] | None:
        """For writers that do not talk. Of those who write the `parts`, one gets all their seals.

        That is the last to hand in its own, and it is then to publish.
        """
        for part, seal in seals.items():
            (text := self._path / f"{part}.new").write_bytes(msgspec.json.encode(seal))
            text.replace(self._path / f"{part}.seal")
        slips = {part: self._path / f"{part}.seal" for part in sorted(parts)}
        try:
            found = {part: slip.read_bytes() for part, slip in slips.items()}
            for slip in slips.values():  # Of two that have found all, only one removes the first.
                slip.unlink()
        except FileNotFoundError:
            return None
        return {part: msgspec.json.decode(text, type=Seal) for part, text in found.items()}

    def publish(self, content: Manifest) -> None:
        """Once all parts are written. It may be repeated, if the one who tried has died."""
        if not self.published.exists():
            for part, seal in content.parts.items():
                check_size(self._path / file_of(part), seal)
            # Never in place, since a publisher that is taken for dead may yet rename the draft.
            text = self._path / f"{MANIFEST}.{secrets.token_hex(4)}"
            text.write_bytes(manifest.encode(content))
            files.sync(text)
            text.replace(self._path / MANIFEST)
            files.sync(self._path)
            self._path.rename(self.published)
        files.sync(self.published.parent)

    def discard(self) -> None:
        """It leaves a published one alone."""
        folder.remove(self._path)

    def close(self) -> None:
        self._lock.close()


class _Lock:
    def __init__(self, parent: Path) -> None:
        self._descriptor = os.open(parent / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # A save may still be running then.

    def take(self, how: int, is_worth_a_wait: Callable[[], object] = lambda: False) -> bool:
        """False if another has it, or the file system has no locks."""
        deadline = time.monotonic() + DYING_S
        while True:
            try:
                fcntl.flock(self._descriptor, how)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline or not is_worth_a_wait():
                    return False
                time.sleep(0.01)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                return False

    def close(self) -> None:
        if self._close.alive:
            with contextlib.suppress(OSError):
                self.take(fcntl.LOCK_UN)  # A forked child would otherwise keep it.
                self._close()
