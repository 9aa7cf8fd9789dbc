"""What every transport does: run one exchange at a time, all or nothing, within one view.

An exchange carries a signature, which must be the same on all members, and a note, which need
not be. No member ends an exchange before it has seen everybody's, and a disagreement uses up the
exchange like any other outcome.

A transport writes a target, or returns an outcome, only once the other members can all finish
without anyone who may die. That moment is its commit.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.values import Part
from actorcomm.protocol.messages import Progress

MAX_TEXT_BYTES = 480  # for a signature, and for a note


def fit_text(text: str) -> str:
    """Shorten a signature or a note to the limit. Texts that differ still do."""
    data = text.encode(errors="replace")
    if len(data) > MAX_TEXT_BYTES:
        digest = hashlib.sha256(data).hexdigest()[:16].encode()
        data = data[: MAX_TEXT_BYTES - 24] + b"... #" + digest
    return data.decode(errors="ignore")


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """An exchange in which all members give the same shape. Plans are cached by its identity."""

    signature: str
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int
    kernel: int | None  # None stacks the members' arrays, where a kernel reduces them
    note: str = ""

    def result_shape(self, size: int) -> tuple[int, ...]:
        return (size, *self.shape) if self.kernel is None else self.shape


class Combine(NamedTuple):
    """Reduce or stack every `source` into `target`. Both are dense, and the same or apart."""

    pattern: Pattern
    source: Array
    target: Array


class Publish(NamedTuple):
    """Show every member this one's `parts`, of any length, joined into one payload."""

    signature: str
    parts: Sequence[Part] = ()
    note: str = ""


Exchange = Combine | Publish


class Outcome(NamedTuple):
    """A committed exchange, with one entry per member. If the signatures differ, nothing moved."""

    signatures: Sequence[str]
    notes: Sequence[str]
    payloads: Sequence[memoryview]  # of a `Publish`; valid until the next exchange
    bytes_sent: int


class Transport(Protocol):
    """One member's end of one view. `halt` and `absent` may be called from any thread."""

    @property
    def in_progress(self) -> bool:
        """Whether peers have seen the start of an exchange that has not ended here."""

    def attempt(self, pattern: Pattern, source: Array, target: Array) -> bool:
        """Finish a small exchange in the caller's thread if that takes almost no waiting.

        Otherwise return false. If `in_progress`, the same exchange must go to `complete` next.
        """

    def complete(self, exchange: Exchange) -> Outcome | None:
        """Run the exchange to its end, or return None once halted."""

    def halt(self) -> None:
        """Interrupt all waits, and commit nothing from now on."""

    def progress(self) -> Progress: ...

    def roll_forward(self) -> Outcome:
        """Commit the halted exchange, which the survivors have found to be complete."""

    def absent(self) -> list[int]:
        """The places, within the view, of the members that this one is waiting for."""
