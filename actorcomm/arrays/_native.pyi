from collections.abc import Callable
from typing import Any, final, overload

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

# The codecs' loops, over dense arrays of float32 or float64. With a `sign` of 0 they write `out`,
# and with 1 or -1 they add to it or subtract from it.

def owe(out: object, values: object, scale: float, residual: object = ..., /) -> float:
    """Write `scale * values + residual`, and return its `energy`."""

def energy(values: object, /) -> float:
    """The sum of the squares, in float64."""

def between(places: object, values: object, low: int, high: int, /) -> int:
    """Fill int64 `places` with those of the first values whose bits, without the sign, are from
    `low` to `high`. Returns how many it has filled."""

def add_at(total: object, places: object, values: object, /) -> None:
    """`places` is of uint32."""

def quantize(
    codes: object, scales: object, values: object, block: int, bits: int, seed: int, /
) -> None:
    """`block` is a multiple of 8. With a `seed` of -1 it rounds to the nearest level."""

def dequantize(
    out: object, codes: object, scales: object, block: int, bits: int, sign: int, /
) -> None: ...
def narrow(halves: object, values: object, is_bfloat16: bool, /) -> None: ...
def widen(out: object, halves: object, is_bfloat16: bool, sign: int, /) -> None: ...
def project(out: object, basis: object, matrix: object, rank: int, on_rows: bool, /) -> None:
    """`basis @ matrix.T` if `on_rows`, or else `basis @ matrix`. The basis has `rank` rows."""

def outer(out: object, left: object, right: object, rank: int, sign: int, /) -> float:
    """`left.T @ right` of two matrices with `rank` rows, added up in the order of those.

    Returns the energy of `out`.
    """

def sum_runs(out: object, rows: object, order: object, starts: object, width: int, /) -> None:
    """Row i of `out` is the sum of `rows[order[starts[i] : starts[i + 1]]]`, in that order."""

def orthonormalise(vectors: object, count: int, /) -> None:
    """Of float64, in place. One that depends on earlier ones becomes zero."""

# The loops of sums.py and the update rules, over dense arrays. A `format` is from `launch.FORMATS`.

def add_scaled(
    total: object, values: object, format: int, factor: float, is_first: int, /
) -> None: ...
def add_fixed(
    total: object,
    values: object,
    format: int,
    factor: float,
    is_first: int,
    limit: float,
    spilled: object,
    /,
) -> None: ...
def from_fixed(total: object, out: object, format: int, factor: float, /) -> None: ...
def sum_of_squares(arrays: tuple[object, ...], rows: int, columns: int, /) -> float:
    """Of dense float32 or float64, by way of `rows * columns` running totals in float64."""

def sgd(gradient: object, weights: object, format: int, scale: float, /, *rule: object) -> None:
    """The rest are the rule's `_kernel_arguments`, which native/updates.h names."""

def adam(gradient: object, weights: object, format: int, scale: float, /, *rule: object) -> None:
    """Likewise."""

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
    def is_tcp(self) -> bool: ...
    @property
    def is_severed(self) -> bool:
        """Whether a read or write has found its socket closed. That is never so with pipes."""
    def __new__(cls, fd: int, pipes: object = ..., side: bool = ..., /) -> Link: ...
    def count_into(self, counters: object, /) -> None:
        """Four int64: bytes sent and received, reads that were filled, and the nanoseconds from
        the first byte of each to its last."""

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
    def met_ns(self) -> int:
        """When the newest exchange had all its headers, on the monotonic clock; 0 until then."""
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

class Handle:
    """The fields of an `Operation`, which a tiny call must make and drop quickly.

    A subclass has `_begin`, which is called if no result is given, and `_on_forgotten`, which is
    called if the handle is dropped while `_seen` is False.
    """

    _name: str
    _value: Any
    _error: BaseException | None
    _wakers: list[Callable[[], object]] | None
    _seen: bool
    contributors: tuple[int, ...]
    bytes_sent: int
    algorithm: str

    @overload
    def __init__(self, name: str, /) -> None: ...
    @overload
    def __init__(
        self, name: str, value: Any, contributors: tuple[int, ...], sent: int, algorithm: str, /
    ) -> None: ...
