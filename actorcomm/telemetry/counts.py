"""Sums that only grow, so that two can be added, or an earlier one taken from a later."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

Key = TypeVar("Key")


class Sums(Struct, frozen=True):
    def __add__(self, other: Self) -> Self:
        return self._combine(other, operator.add)

    def __sub__(self, other: Self) -> Self:
        return self._combine(other, operator.sub)

    def _combine(self, other: Self, how: Callable[[Any, Any], Any]) -> Self:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return type(self)(*(a if isinstance(a, str) else how(a, b) for a, b in pairs))


Summed = TypeVar("Summed", bound=Sums)


class Traffic(Sums, frozen=True):
    """Operations that have committed."""

    count: int = 0
    bytes: int = 0  # the payload that was sent, or by `recv` received
    seconds: float = 0.0  # from each one's turn to its end, with the wait for its peers

    @property
    def bandwidth(self) -> float | None:
        """In bytes a second."""
        return self.bytes / self.seconds if self.bytes and self.seconds > 0 else None


class LinkStats(Sums, frozen=True):
    """All that has passed between a rank and one peer, headers too."""

    medium: Literal["tcp", "shm"]
    bytes_sent: int = 0
    bytes_received: int = 0
    count: int = 0  # of the pieces that have arrived
    seconds: float = 0.0  # from the first byte of each to its last

    @property
    def bandwidth(self) -> float | None:
        """From the peer, in bytes a second. Waiting for a late peer does not lower it."""
        is_known = self.bytes_received and self.seconds > 0
        return self.bytes_received / self.seconds if is_known else None


class Transfers(Sums, frozen=True):
    """Copies in one direction between the host and the GPU."""

    copies: int = 0
    bytes: int = 0
    seconds: float = 0.0


class CodecStats(Sums, frozen=True):
    """Sums over the calls that have committed. Errors leave out those that overflowed."""

    calls: int = 0
    bytes_before: int = 0  # of the tensors
    bytes_after: int = 0  # of their encodings, with indices and scales
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    squared_norm: float = 0.0  # of what this rank had to send, with its residuals
    squared_error: float = 0.0  # of what it left out

    @property
    def ratio(self) -> float | None:
        """`bytes_before` over `bytes_after`."""
        return self.bytes_before / self.bytes_after if self.bytes_after else None

    @property
    def relative_error(self) -> float | None:
        """The norm of what was left out, over that of what there was to send."""
        is_known = 0 < self.squared_norm < math.inf and self.squared_error >= 0
        return math.sqrt(self.squared_error / self.squared_norm) if is_known else None


def add_up(items: Iterable[tuple[Key, Summed]]) -> dict[Key, Summed]:
    totals: dict[Key, Summed] = {}
    for key, each in items:
        totals[key] = totals[key] + each if key in totals else each
    return totals


def growth(now: Mapping[Key, Summed], before: Mapping[Key, Summed]) -> dict[Key, Summed]:
    """Without those that have not grown."""
    changed = {key: each for key, each in now.items() if each != before.get(key)}
    return {key: each - before[key] if key in before else each for key, each in changed.items()}
