"""Writes files and folders so that they are on the disk afterwards. All may raise `OSError`."""

import errno
import os
import re
from pathlib import Path

from actorcomm.errors import CheckpointError
from actorcomm.storage.outline import Array


def write_tensors(
    file: Path, tensors: dict[str, Array], metadata: dict[str, str] | None = None
) -> None:
    """They must be dense, and on the host."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:  # Only its text has the cause.
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(file)) from None
        raise CheckpointError(f"{file}: {error}") from None
    _follow_umask(file)
    sync(file)


def make_folder(path: Path) -> None:
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # Some cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _follow_umask(file: Path) -> None:
    """safetensors makes files that only their owner can read."""
    try:
        file.chmod(file.parent.stat().st_mode & 0o666)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):  # It has no modes.
            raise
