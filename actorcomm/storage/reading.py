"""Opens a published checkpoint. No part is parsed before its checksum has been found right."""

import contextlib
import errno
import hashlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actorcomm.storage import manifest, outline
from actorcomm.storage.manifest import MANIFEST, MAX_MANIFEST_BYTES, Damaged, Seal, file_of

# Any other error, such as a lack of permission, says nothing against the checkpoint.
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EIO, errno.EBADMSG)


class Checkpoint:
    """All of it may raise `Damaged` or `OSError`, and for a newer format `CheckpointError`."""

    def __init__(self, path: Path) -> None:
        self.path, file = path, path / MANIFEST
        with _reading(file):
            if _size(file) > MAX_MANIFEST_BYTES:
                raise Damaged(f"{file} is too large for a manifest")
            self.manifest = manifest.decode(text := file.read_bytes(), file)
        self.checksum = hashlib.sha256(text).hexdigest()  # It tells checkpoints apart.
        self._checked: set[str] = set()

    def check_sizes(self) -> None:
        """Finds a part that is missing or cut short, without reading any."""
        for part, seal in self.manifest.parts.items():
            check_size(self.path / file_of(part), seal)

    def check(self, part: str) -> Path:
        if (seal := self.manifest.parts.get(part)) is None:
            raise Damaged(f"{self.path / MANIFEST} lists no part {part!r}")
        check_size(file := self.path / file_of(part), seal)
        with _reading(file):
            if part not in self._checked and seal_of(file) != seal:
                raise Damaged(f"{file} does not match its checksum")
        self._checked.add(part)
        return file

    def read(self, part: str, revive: outline.Revive = lambda leaf: leaf.array) -> Any:
        from safetensors import SafetensorError

        with _reading(file := self.check(part)):
            try:
                return outline.rebuild(_load(file), revive)
            except (KeyError, RecursionError, SafetensorError, TypeError, ValueError) as error:
                raise Damaged(f"{file} is not a valid part ({error})") from None


def _load(file: Path) -> dict[str, Any]:
    from safetensors import safe_open

    # Not by mmap, where a file that shrinks would be the end of the process.
    opened: Any = safe_open(file, "np", backend="pread")
    with opened:
        if any(opened.get_slice(name).get_dtype() == "BF16" for name in opened.offset_keys()):
            import ml_dtypes  # noqa: F401  # It teaches numpy the name, and takes a second to load.
        return dict(opened.get_tensors())


def seal_of(file: Path) -> Seal:
    with file.open("rb") as stream:
        checksum = hashlib.file_digest(stream, "sha256").hexdigest()
        return Seal(stream.tell(), checksum)


def check_size(file: Path, seal: Seal) -> None:
    with _reading(file):
        if (size := _size(file)) != seal.bytes:
            raise Damaged(f"{file} has {size} bytes instead of {seal.bytes}")


def _size(file: Path) -> int:
    if not stat.S_ISREG((status := file.stat()).st_mode):  # To read a pipe would wait for ever.
        raise Damaged(f"{file} is not a file")
    return status.st_size


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _SIGNS_OF_DAMAGE:
            raise
        problem = "is missing" if error.errno == errno.ENOENT else f"is unreadable ({error})"
        raise Damaged(f"{file} {problem}") from None
