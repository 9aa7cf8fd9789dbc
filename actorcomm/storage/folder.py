"""A folder of checkpoints: their names and their order, and removing old ones and leftovers.

A checkpoint comes and goes by one rename, so whatever has such a name was whole when it got it.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from actorcomm.errors import CheckpointError, InvalidArgument
from actorcomm.storage.manifest import MANIFEST, PART_NAME, Damaged
from actorcomm.storage.reading import Checkpoint

log = logging.getLogger("actorcomm")

DRAFT, TRASH = ".draft", ".trash"
_NAME = re.compile(r"([0-9]{6,})-view[0-9]+-step[0-9]+-[0-9a-f]{8}(\.draft|\.trash)?")
_OWN_FILE = re.compile(rf"manifest\.json(\.[0-9a-f]{{8}})?|part-{PART_NAME}\.safetensors")


def as_folder(what: str, path: object) -> Path:
    """Absolute, so that it stays the same if the program changes its directory."""
    try:
        text = os.fsdecode(path)  # type: ignore[arg-type]
        is_valid = bool(text) and b"\0" not in os.fsencode(text)
    except (TypeError, UnicodeError):
        is_valid = False
    if not is_valid:
        raise InvalidArgument(f"{what} must be the path of a folder; got {path!r}")
    if re.match(r"\w+://", text):
        raise InvalidArgument(f"{what} must be on a mounted file system; got the URL {text!r}")
    return Path(os.path.expanduser(text)).absolute()


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether `connect(restore=path)` would find a checkpoint there, be it whole or damaged."""
    return bool(find(as_folder("path", path)))


def find(path: Path) -> list[str]:
    """The checkpoints in a folder, newest first, or "." if it is itself one."""
    try:
        names = _named(path, None)
    except (FileNotFoundError, NotADirectoryError):
        return []
    is_one = (path / MANIFEST).exists() and path.suffix not in (DRAFT, TRASH)
    return names or (["."] if is_one else [])


def age_of(name: str) -> tuple[int, str]:
    """Sorts the newest first. A view and a step would not, since each run counts them anew."""
    return -int(match[1]) if (match := _NAME.fullmatch(name)) else 0, name


def new_name(folder: Path, view: int, step: int) -> str:
    return name_of(highest_number(folder) + 1, view, step, new_token())


def name_of(number: int, view: int, step: int, token: str) -> str:
    return f"{number:06}-view{view}-step{step}-{token}"


def new_token() -> str:
    """It tells a name from one that another job takes at the same moment."""
    return secrets.token_hex(4)


def highest_number(folder: Path) -> int:
    taken = (int(match[1]) for match in map(_NAME.fullmatch, os.listdir(folder)) if match)
    return max(taken, default=0)


def prune(folder: Path, keep: int, damaged: Collection[str] = ()) -> None:
    """Remove what is older than the newest `keep` that seem whole, and are not known `damaged`."""
    kept = 0
    for name in _named(folder, None):
        path, is_whole = folder / name, name not in damaged
        try:
            # Somebody wants one that is a link, or has put a file of their own in it.
            if path.is_symlink() or not all(map(_OWN_FILE.fullmatch, os.listdir(path))):
                continue
            Checkpoint(path).check_sizes()
        except Damaged:
            is_whole = False
        except (CheckpointError, OSError):  # It is a newer release's, or not ours to read.
            continue
        if kept < keep:
            kept += is_whole
        else:
            remove(path)


def leftovers(folder: Path) -> list[Path]:
    """They may be saves in progress, unless the folder's lock says that there is none."""
    paths = (folder / name for suffix in (DRAFT, TRASH) for name in _named(folder, suffix))
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def remove(path: Path) -> None:
    """Of several who try, one does it. A failure is only logged, and left to a later save."""
    try:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(path.with_suffix(TRASH)))
    except OSError as error:
        log.warning("could not remove %s: %s", path, error)


def _named(folder: Path, suffix: str | None) -> list[str]:
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return sorted((match[0] for match in matches if match[2] == suffix), key=age_of)
