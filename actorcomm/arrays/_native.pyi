from typing import final

KERNELS: tuple[str, ...]  # "op:dtype"; a REDUCE instruction names a kernel by its place here
INSTRUCTION_SET: str  # of the kernels' version that this processor runs
FLAG_BYTES: int
PIPES_BYTES: int
MAX_MEMBERS: int

DONE: int  # The program ran to its end.
STALLED: int  # A wait ran out of patience, or the lane is halted.
PAUSED: int  # All headers have arrived, and the caller must choose what runs next.

def address(dense: object, /) -> int: ...
def combine(kernel: int, target: object, rows: object, count: int, /) -> None:
    """Reduce `count` rows of the target's length, with the GIL released."""

def copy_dense(target: object, source: object, /) -> None:
    """The two are the same or apart. A large copy bypasses the cache."""

@final
class Link:
    """A stream to one peer: a socket, or a pair of pipes in shared memory with it as doorbell.

    It takes the descriptor over. No call waits, and one that cannot go on moves 0 bytes.
    """

    @property
    def fd(self) -> int: ...
    @property
    def moved(self) -> int: ...
    @property
    def is_severed(self) -> bool:
        """Whether a read or write has found its socket closed. That is never so with pipes."""
    def __new__(cls, fd: int, pipes: object = ..., side: bool = ..., /) -> Link: ...
    def read(self, target: object, /) -> int: ...
    def write(self, source: object, /) -> int: ...
    def doze(self, reading: bool, writing: bool, /) -> int:
        """The events to poll `fd` for: none once the peer has gone, and -1 to try again first."""

@final
class Lane:
    """Runs programs as one member of a segment: flags, two sets of slots, and two of cells.

    Only one thread may run at a time. A program that did not end goes on where it stopped,
    and another one that is run after a pause starts from its beginning.
    """

    awake_ns: int  # how long a wait yields its core before it sleeps
    link_awake_ns: int  # the same for a wait on links
    @property
    def finished(self) -> int: ...
    @property
    def in_progress(self) -> bool: ...
    @property
    def held(self) -> bool:
        """Whether the running exchange could be finished without any other member."""

    def __new__(
        cls, segment: object, index: int, size: int, slots_bytes: int, cells_bytes: int, /
    ) -> Lane: ...
    def run(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        """Run with the GIL released."""

    def run_briefly(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        """Run with the GIL held: beside a busy thread, getting it back would take 5 ms."""

    def attach(self, member: int, link: Link, /) -> None: ...
    def halt(self) -> None:
        """End all waits and stop commits, from any thread."""

    def allow_commit(self) -> None: ...
    def behind(self) -> list[int]:
        """The members that have not come as far as this one."""
