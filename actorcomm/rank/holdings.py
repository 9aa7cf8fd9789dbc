"""What a rank's communicators hold in common, and how a checkpoint's arrays cross into them."""

import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.compression.keys import Keys
from actorcomm.compression.stats import Ledger
from actorcomm.protocol.messages import Group
from actorcomm.rank.counters import Counters
from actorcomm.storage import Leaf


@dataclass(frozen=True, slots=True)
class Restored:
    """The checkpoint that `connect(restore=...)` has opened. It is the same one on all ranks."""

    path: Path
    step: int
    state: Any = field(repr=False)  # as given to `checkpoint`
    members: tuple[int, ...]  # of the job that saved it
    groups: tuple[tuple[int, ...], ...]  # that this rank had open, and can make again
    skipped: tuple[Path, ...]  # newer ones that are damaged


class Holdings:
    """The supervisor keeps it, so no actor's crash changes what a checkpoint gets."""

    def __init__(self, transport: str) -> None:
        self.keys: dict[Group, Keys] = {}  # also of restored groups that have not been made yet
        self.ledger = Ledger()
        self.restored: Restored | None = None
        self.earlier = Counters()  # a checkpoint's
        self.paged = 0, 0  # bytes, in and out
        self.trainers_folders: dict[str, object] = {}  # by real path, with who saves there
        self._transport = transport

    def keys_of(self, group: Group) -> Keys:
        return self.keys.setdefault(group, Keys())

    def count_paging(self, bytes_in: int, bytes_out: int) -> None:
        self.paged = self.paged[0] + bytes_in, self.paged[1] + bytes_out

    def seat(self) -> str:
        """What this rank's link costs depend on, apart from its node's number."""
        return f"{self._transport} on {socket.gethostname()}"


def adopt(value: object, path: str) -> Leaf | None:
    if (array := foreign.view(value, path)) is None:
        return None
    on_gpu = sides.on_gpu(array)
    library = "torch" if foreign.is_tensor(value) else "cupy" if on_gpu else "numpy"
    return Leaf(array, library, "cuda" if on_gpu else "cpu")


def fetch(array: Array) -> Array:
    return sides.convert(array, gpu=False)


def revive(leaf: Leaf) -> Any:
    """As in a `sync`, it stays numpy's where this rank lacks the GPU or the library."""
    array = leaf.array
    if leaf.device == "cuda" and this_rank.available() is not None:
        array = sides.convert(array, gpu=True)
    return foreign.as_tensor(array) if leaf.library == "torch" else array
