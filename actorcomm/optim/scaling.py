"""Dynamic loss scaling. It follows from the reduced gradient alone, so all ranks agree."""

from dataclasses import dataclass
from typing import NamedTuple

from actorcomm.errors import InvalidArgument, require_count, require_number

LOWEST, HIGHEST = 1.0, 2.0**32


class Scale(NamedTuple):
    value: float
    clean_steps: int = 0  # since it last changed


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """For a trainer's `loss_scale=`. The scale is multiplied by `growth` after `interval` steps
    without an overflow, and by `backoff` at each overflow. It stays between 1 and 2^32."""

    initial: float = 2.0**16
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        if require_number("initial", self.initial, LOWEST) > HIGHEST:
            raise InvalidArgument(f"initial must be at most 2**32; got {self.initial!r}")
        require_number("growth", self.growth, 1)
        if require_number("backoff", self.backoff, 0, above=True) > 1:
            raise InvalidArgument(f"backoff must be at most 1; got {self.backoff!r}")
        require_count("interval", self.interval, 1)

    def _after(self, scale: Scale, overflowed: bool) -> Scale:
        if overflowed:
            return Scale(max(LOWEST, scale.value * self.backoff))
        if scale.clean_steps + 1 >= self.interval:
            return Scale(min(HIGHEST, scale.value * self.growth))
        return Scale(scale.value, scale.clean_steps + 1)
