"""The figures of one rank or of several, and what follows from them."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec import Struct

from actorcomm.errors import InvalidArgument
from actorcomm.telemetry.counts import CodecStats, LinkStats, Traffic, Transfers, add_up
from actorcomm.telemetry.diagnosis import Diagnosis, diagnose, imbalance_of, memory_by_rank
from actorcomm.telemetry.figures import RankStats, Recovery, TrainingStats

FORMAT_VERSION = 1

_DERIVED = (
    *("bandwidth", "ratio", "relative_error", "mean", "goodput"),
    *("seconds", "samples_per_second", "tokens_per_second"),
)
_TOTALS = (
    *("operations", "algorithms", "codecs", "to_host", "to_device"),
    *("memory_imbalance", "failures", "replacements", "goodput"),
)


class _Head(Struct):
    version: int


class Stats(Struct, frozen=True):
    """What ranks have measured. `ranks` has each one's own figures, and the properties sum them.
    Print it, or add another rank's to it."""

    ranks: dict[int, RankStats]

    @property
    def operations(self) -> dict[str, Traffic]:
        """The calls that have committed, by operation."""
        return add_up(item for each in self.ranks.values() for item in each.operations.items())

    @property
    def algorithms(self) -> dict[str, Traffic]:
        """The same, by algorithm."""
        return add_up(item for each in self.ranks.values() for item in each.algorithms.items())

    @property
    def codecs(self) -> dict[str, CodecStats]:
        """The compressed calls, by codec."""
        return add_up(item for each in self.ranks.values() for item in each.codecs.items())

    @property
    def links(self) -> dict[tuple[int, int], LinkStats]:
        """What has passed over links, by rank and peer."""
        return {
            (rank, peer): link
            for rank, each in self.ranks.items()
            for peer, link in each.links.items()
        }

    @property
    def to_host(self) -> Transfers:
        """The copies from GPUs."""
        return sum((each.to_host for each in self.ranks.values()), Transfers())

    @property
    def to_device(self) -> Transfers:
        """The copies to GPUs."""
        return sum((each.to_device for each in self.ranks.values()), Transfers())

    @property
    def bytes_paged_in(self) -> int:
        """The offloaded state that was fetched."""
        return sum(each.bytes_paged_in for each in self.ranks.values())

    @property
    def bytes_paged_out(self) -> int:
        """The offloaded state that was put away."""
        return sum(each.bytes_paged_out for each in self.ranks.values())

    @property
    def memory_imbalance(self) -> float | None:
        """(most - least) / most, of the GPUs' memory if all ranks have one, or else of resident."""
        return imbalance_of(memory_by_rank(self.ranks))

    # All ranks see the same steps and failures, so these are from the one that has seen most.

    @property
    def training(self) -> TrainingStats | None:
        """A trainer's steps, or None if there has been none."""
        known = (each.training for each in self.ranks.values() if each.training is not None)
        return max(known, key=lambda training: training.steps, default=None)

    @property
    def failures(self) -> int:
        """How many ranks have been lost."""
        return max((each.failures for each in self.ranks.values()), default=0)

    @property
    def replacements(self) -> int:
        """How many have been replaced."""
        return max((each.replacements for each in self.ranks.values()), default=0)

    @property
    def recoveries(self) -> tuple[Recovery, ...]:
        """The latest losses and arrivals."""
        return max((each.recoveries for each in self.ranks.values()), key=len, default=())

    @property
    def goodput(self) -> float | None:
        """The share of the time that failures did not cost."""
        oldest = max(self.ranks.values(), key=lambda each: each.seconds, default=None)
        return None if oldest is None else oldest.goodput

    def diagnose(self) -> Diagnosis:
        """Name what holds the job back. A straggler or an imbalance needs several ranks'
        figures."""
        return diagnose(self.ranks)

    def since(self, earlier: Self) -> Self:
        """What has been added after an earlier reading."""
        before = earlier.ranks
        return type(self)(
            {r: each.since(before[r]) if r in before else each for r, each in self.ranks.items()}
        )

    def __add__(self, other: Self) -> Self:
        if both := sorted(self.ranks.keys() & other.ranks.keys()):
            raise InvalidArgument(
                f"both have the figures of rank {both[0]}; add up different ranks', and use "
                "since() to compare two readings of one"
            )
        return type(self)(dict(sorted({**self.ranks, **other.ranks}.items())))

    def __str__(self) -> str:
        from actorcomm.telemetry.tables import describe_stats  # It imports this module.

        return describe_stats(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with the totals and the diagnosis. What is not known is left out."""
        totals = {name: getattr(self, name) for name in _TOTALS}
        whole = {"version": FORMAT_VERSION, **totals, "diagnosis": self.diagnose()}
        return dict(_plain(whole | {"ranks": self.ranks}))

    def to_json(self) -> str:
        """`to_dict()` as JSON."""
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Self:
        """Read what `to_dict()` gave, or parsed JSON."""
        try:
            if (version := msgspec.convert(plain, _Head).version) > FORMAT_VERSION:
                raise InvalidArgument(
                    f"these statistics have format version {version}, and this release reads up "
                    f"to version {FORMAT_VERSION}; upgrade actorcomm"
                )
            return msgspec.convert(plain, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"this is not what Stats.to_dict() gives: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        derived = [name for name in _DERIVED if hasattr(value, name)]
        value = {name: getattr(value, name) for name in (*value.__struct_fields__, *derived)}
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items() if _is_known(each)}
    return [*map(_plain, value)] if isinstance(value, tuple) else value


def _is_known(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and not math.isfinite(value))
