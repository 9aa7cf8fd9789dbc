"""What every transport does: run one exchange at a time, all or nothing, within one view.

An exchange begins with a header from each member, and none ends it before it has seen them all. If
their claims are the same, each makes the move that it expected. Otherwise each plans one from the
headers, so a disagreement uses up the exchange like any other outcome.

A transport writes a caller's buffer, or returns an outcome, only once the other members can all
finish without anyone who may die. That moment is its commit.
"""

from collections.abc import Callable, Sequence
from mmap import mmap
from typing import Any, NamedTuple, Protocol

from actorcomm.arrays.dtypes import Array
from actorcomm.protocol.messages import Progress
from actorcomm.schedules.pattern import CLAIM_BYTES, HEADER_BYTES, Pattern

TEXT_AT = CLAIM_BYTES + 1
MAX_TEXT_BYTES = HEADER_BYTES - TEXT_AT

Attempt = Callable[..., int]  # It takes the target and the sources, and gives DONE if it finished.


def make_header(claim: bytes, text: bytes) -> bytes:
    return claim + bytes([len(text)]) + text


class Headers(NamedTuple):
    claims_agree: bool
    texts: tuple[bytes, ...]


def read_headers(memory: bytes | mmap, starts: Sequence[int]) -> Headers:
    claims = {memory[at : at + CLAIM_BYTES] for at in starts}
    texts = [memory[at + TEXT_AT : at + TEXT_AT + memory[at + CLAIM_BYTES]] for at in starts]
    return Headers(len(claims) == 1, tuple(texts))


class Move(NamedTuple):
    """The data of an exchange. Arrays are dense; a source is the target itself or apart from it."""

    pattern: Pattern
    target: Array
    sources: Sequence[Array]  # one, or in an all-to-all one for each member
    finish: Callable[[Array], Any] | None = None  # for the engine: makes the value from the target
    private: bool = True  # False if the target of an all-reduce may not change before the commit


class Exchange(NamedTuple):
    header: bytes
    move: Move | None  # Members with the same claim must all have one, or all have none.
    plan: Callable[[tuple[bytes, ...]], Move]  # gets the text of each member's header


class Outcome(NamedTuple):
    move: Move
    bytes_sent: int
    algorithm: str
    own_s: float = 0.0  # how long the data took; measured only over links
    slowest_s: float = 0.0  # the same on all members


class Transport(Protocol):
    """One member's end of one group in one view. Any thread may halt it, or ask who is absent."""

    @property
    def in_progress(self) -> bool:
        """Whether peers have seen the start of an exchange that has not ended here."""

    @property
    def is_local(self) -> bool:
        """Whether an `attempt` can ever succeed."""

    @property
    def met_ns(self) -> int:
        """When the newest exchange had all its headers, on the monotonic clock; 0 until then."""

    def attempt(self, exchange: Exchange) -> Outcome | None:
        """Finish a small exchange in the caller's thread, if that takes almost no waiting.

        Otherwise return None. If `in_progress`, its like must go to `complete` next.
        """

    def bind(self, header: bytes, pattern: Pattern) -> Attempt | None:
        """The same for an expected move, ready to be made any number of times, if it is small.

        It saves the objects that would take most of a tiny exchange's time.
        """

    def complete(self, exchange: Exchange) -> Outcome | None:
        """Run the exchange to its end, or return None once halted."""

    def halt(self) -> None:
        """Interrupt all waits, and commit nothing from now on."""

    def progress(self) -> Progress: ...

    def roll_forward(self) -> Outcome:
        """Commit the halted exchange, which the survivors have found to be complete."""

    def absent(self) -> list[int]:
        """The places of the members that this one may be waiting for."""

    def severed(self) -> list[int]:
        """The places of those to which a TCP link has broken."""

    def release(self) -> None:
        """Let go of what the node keeps for this transport, before its view has ended."""
