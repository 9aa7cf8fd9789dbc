from typing import final

KERNELS: tuple[str, ...]  # "op:dtype"; a REDUCE instruction names a kernel by its place here
FLAG_BYTES: int
MAX_MEMBERS: int

DONE: int  # The program ran to its end.
STALLED: int  # A wait ran out of patience, or the lane is halted.
PAUSED: int  # All headers have arrived, and the caller must choose what runs next.
HELD: int  # Only the commit is left, and the lane is halted.

@final
class Lane:
    """Runs programs as one member of a segment: flags, two sets of slots, and two of cells.

    Only one thread may run at a time. A program that did not end goes on where it stopped.
    """

    position: int
    awake_ns: int  # how long a wait yields its core before it sleeps
    @property
    def finished(self) -> int: ...
    def __new__(
        cls, segment: object, index: int, size: int, slots_bytes: int, cells_bytes: int, /
    ) -> Lane: ...
    def run(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        """Run with the GIL released."""

    def run_briefly(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        """Run with the GIL held: beside a busy thread, getting it back would take 5 ms."""

    def halt(self) -> None:
        """End all waits and stop commits, from any thread."""

    def allow_commit(self) -> None: ...
    def behind(self) -> list[int]:
        """The members that have not come as far as this one."""
