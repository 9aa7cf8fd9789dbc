"""What all codecs have in common."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from actorcomm.compression.piece import Piece, Rounds
from actorcomm.errors import InvalidArgument, require_count, require_number

DEFAULT_FRACTION = 0.01


class Codec(ABC):
    """What `codec=` takes. It keeps no state. To write your own, derive from `Encoder`."""

    feedback: bool = True  # whether what a call leaves out is added to the next with its key
    warmup: int = 0  # how many of a key's first calls go uncompressed

    def __str__(self) -> str:
        """Ranks on which this differs get a `Mismatch`."""
        return repr(self) if dataclasses.is_dataclass(self) else type(self).__name__

    @abstractmethod
    def _reduce(self, piece: Piece) -> Rounds:
        """Fill `piece.total` with the same bits on all members, and leave in `piece.owed` only
        what was not sent. All members must ask for the same kinds of transfer."""

    @property
    def _keeps_residual(self) -> bool:
        return self.feedback

    @property
    def _takes_slices(self) -> bool:
        """Whether a long tensor may be cut into pieces."""
        return False

    @property
    def _needs_history(self) -> bool:
        """Whether all members must have the same count of calls, and the same warm start."""
        return self.warmup > 0

    @property
    def _needs_links(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class Builtin(Codec):
    """One that can be written as a string."""

    _name: ClassVar[str]
    _always_shown: ClassVar[tuple[str, ...]] = ()

    feedback: bool = True
    warmup: int = 0

    def __post_init__(self) -> None:
        require_flag("feedback", self.feedback)
        self._settle(warmup=require_count("warmup", self.warmup, 0))

    def __str__(self) -> str:
        first, second, *own = dataclasses.fields(self)
        settings = [
            f"{field.name}={str(value).lower()}"
            for field in (*own, first, second)
            if (value := getattr(self, field.name)) != field.default
            or field.name in self._always_shown
        ]
        return f"{self._name}:{','.join(settings)}".removesuffix(":")

    def _settle(self, **checked: object) -> None:
        """So that all ways to write a setting give the same string."""
        vars(self).update(checked)


@dataclass(frozen=True, kw_only=True)
class Sparsifier(Builtin):
    """Keeps `k` values of each tensor, or a `fraction` of them, and always at least one."""

    fraction: float | None = None
    k: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None and self.fraction is not None:
            raise InvalidArgument(f"{self._name} takes fraction or k, not both")
        if self.k is not None:
            self._settle(k=require_count("k", self.k, 1))
        else:
            fraction = DEFAULT_FRACTION if self.fraction is None else self.fraction
            self._settle(fraction=require_share("fraction", fraction))

    def _count(self, size: int) -> int:
        return min(size, self.k or max(1, round((self.fraction or 0) * size)))


def require_share(what: str, value: object) -> float:
    if (share := require_number(what, value, 0, above=True)) > 1:
        raise InvalidArgument(f"{what} must be at most 1; got {value!r}")
    return share


def require_flag(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{what} must be true or false; got {value!r}")
