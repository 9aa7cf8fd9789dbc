"""What an exchange moves, whichever transport and algorithm move it."""

from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate

from actorcomm.arrays.dtypes import BYTE, DType

HEADER_BYTES = 128  # the longest header of an exchange
CLAIM_BYTES = 8  # A header begins with this many, which are the same on members that agree.
LINE_BYTES = 64  # Every element size divides it.


class Kind(Enum):
    """A broadcast is a gather, and a reduce a scatter, in which all blocks but one are empty."""

    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    ALL_TO_ALL = "all_to_all"


@dataclass(slots=True, eq=False)
class Pattern:
    """One member's side of an exchange. It never changes, and programs are cached by its identity.

    `counts` holds bytes. An all-reduce has one count. The others have a block for each member: the
    part of the source that it gets reduced, or the part of the target that comes from it.
    """

    kind: Kind
    counts: tuple[int, ...]
    dtype: DType = BYTE
    op: str = "sum"
    algorithm: str = "auto"
    align: int = 1  # Each block starts at a multiple of this.
    keeps_own: bool = True  # whether a gather copies this member's block to its target
    sends: tuple[int, ...] = ()  # of an all-to-all: the length of each source
    longest: int = 0  # the longest block on any member; only an all-to-all has to be told
    repeats: int = 1  # more than one only to measure a link
    brief: bool = True  # whether a caller's thread may run it, if it is small
    starts: tuple[int, ...] = field(init=False)
    nbytes: int = field(init=False)  # of all blocks, with their gaps
    root: int | None = field(init=False)  # the member that has the only block, if one has

    def __post_init__(self) -> None:
        padded = (-(-count // self.align) * self.align for count in self.counts)
        *starts, self.nbytes = accumulate(padded, initial=0)
        self.starts = tuple(starts)
        self.longest = max(self.longest, *self.counts)
        is_rooted = self.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER)
        is_rooted &= sum(self.counts) == self.longest
        self.root = self.counts.index(self.longest) if is_rooted else None

    def given_by(self, place: int) -> int:
        """The bytes that this member lays out for the others, if there are any."""
        match self.kind:
            case Kind.ALL_REDUCE:
                return self.nbytes
            case Kind.REDUCE_SCATTER:
                return self.nbytes - self.counts[place]
            case Kind.ALL_GATHER:
                return self.counts[place]
            case Kind.ALL_TO_ALL:
                return sum(self.sends) - self.sends[place]


def even_shares(nbytes: int, itemsize: int, count: int) -> tuple[int, ...]:
    """In bytes of whole elements, the longer ones first."""
    each, extra = divmod(nbytes // itemsize, count)
    return tuple((each + (place < extra)) * itemsize for place in range(count))
