"""What one rank has measured. A figure that could not be read is None, or missing from its dict."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from actorcomm.telemetry.counts import CodecStats, LinkStats, Traffic, Transfers, growth

RECENT = 10  # samples, in a moving average and on each side of a trend

Part = Literal[
    "data",
    "forward",
    "backward",
    "compute",
    "update",
    "communication",
    "evaluation",
    "checkpoint",
    "other trainers",
    "other",
]
WORK: tuple[Part, ...] = (
    "forward",
    "backward",
    "compute",
    "update",
    "evaluation",
    "other trainers",
)


class Sample(Struct, frozen=True):
    """What was done in a second or more. A trainer's cover whole steps."""

    time: float  # of its end, as time.time() gives it
    seconds: float
    count: int  # operations, or a trainer's samples
    size: float  # their bytes, or tokens


class Rate(Struct, frozen=True):
    """A speed for each second: in the last sample, over the last ten, and in the best kept."""

    current: float
    average: float
    peak: float


class Timing(Struct, frozen=True):
    """Of `count` calls: the `seconds` of all, and those of the shortest and the longest."""

    count: int
    seconds: float
    min: float
    max: float

    @property
    def mean(self) -> float:
        """The seconds of one call."""
        return self.seconds / self.count

    def __add__(self, other: Self) -> Self:
        least, most = min(self.min, other.min), max(self.max, other.max)
        return type(self)(self.count + other.count, self.seconds + other.seconds, least, most)


class LayerTimes(Struct, frozen=True):
    """The times of a layer's calls."""

    forward: Timing | None = None
    backward: Timing | None = None


class Gpu(Struct, frozen=True):
    """A rank's GPU as NVML has it, so other processes count too. Memory is in bytes."""

    bus_id: str
    utilisation: float | None = None  # from 0 to 1
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: float | None = None  # in °C


class Wait(Struct, frozen=True):
    """An operation that does not get on."""

    operation: str
    ranks: tuple[int, ...]  # that it has not heard from; none while the members change
    seconds: float


class Recovery(Struct, frozen=True):
    """A loss of ranks or an arrival, and how long it held this rank up."""

    time: float
    view: int
    lost: dict[int, str]  # why each rank went
    joined: tuple[int, ...]
    seconds: float


class Saved(Struct, frozen=True):
    """A checkpoint, and when this rank learnt that it is whole."""

    step: int
    time: float


class TrainingStats(Struct, frozen=True):
    """A trainer's steps that have committed. Each lasts from the end of the one before."""

    steps: int
    samples: int  # of the whole job
    own_samples: int
    parts: dict[Part, float]  # seconds
    last_share: int  # this rank's samples in the last step
    tokens: float | None = None  # the sum of the `weight`s, if any was given
    layers: dict[str, LayerTimes] = {}
    history: tuple[Sample, ...] = ()
    began: float = 0.0  # when the trainer was made or reset

    @property
    def seconds(self) -> float:
        """The sum of the `parts`."""
        return sum(self.parts.values())

    @property
    def samples_per_second(self) -> Rate | None:
        """The whole job's speed."""
        return self._rate([each.count for each in self.history], self.samples)

    @property
    def tokens_per_second(self) -> Rate | None:
        """The same in `tokens`, if any `weight` was given."""
        sizes = [each.size for each in self.history]
        return None if self.tokens is None else self._rate(sizes, self.tokens)

    def since(self, earlier: Self | None) -> Self | None:
        """The sums from then on, or None if no step has committed. Layers' times stay as they
        are."""
        if earlier is None or earlier.began != self.began or earlier.steps > self.steps:
            return self
        if earlier.steps == self.steps:
            return None
        return replace(
            self,
            steps=self.steps - earlier.steps,
            samples=self.samples - earlier.samples,
            own_samples=self.own_samples - earlier.own_samples,
            tokens=None if self.tokens is None else self.tokens - (earlier.tokens or 0),
            parts={part: s - earlier.parts.get(part, 0) for part, s in self.parts.items()},
        )

    def _rate(self, amounts: Sequence[float], total: float) -> Rate | None:
        seconds = [each.seconds for each in self.history]
        if not seconds:  # It is younger than one sample.
            amounts, seconds = [total], [self.seconds]
        if not seconds[-1] > 0:
            return None
        rates = [amount / length for amount, length in zip(amounts, seconds, strict=True)]
        return Rate(rates[-1], sum(amounts[-RECENT:]) / sum(seconds[-RECENT:]), max(rates))


class RankStats(Struct, frozen=True):
    """One rank's figures. Sums are over `seconds`, which start once the ranks have first met."""

    time: float  # when it was read
    seconds: float
    step: int
    operations: dict[str, Traffic]
    algorithms: dict[str, Traffic]
    links: dict[int, LinkStats]  # by peer
    codecs: dict[str, CodecStats]
    to_host: Transfers
    to_device: Transfers
    bytes_paged_in: int  # of offloaded state
    bytes_paged_out: int
    failures: int  # of other ranks
    replacements: int
    actor_restarts: int
    lost_seconds: float  # in recoveries, and in work that had to be done again
    recoveries: tuple[Recovery, ...]
    memory: dict[str, int]  # bytes, by kind
    communication_seconds: float | None = None  # in which the program was blocked in operations
    memory_pressure: float | None = None  # how full the tightest limit is, from 0 to 1
    gpu: Gpu | None = None
    wait: Wait | None = None
    checkpoint: Saved | None = None
    training: TrainingStats | None = None
    history: tuple[Sample, ...] = ()
    collective_seconds: float = 0.0  # of `seconds`, in collectives, whether waited for or not
    began: float = 0.0  # when the rank connected, or was reset

    @property
    def goodput(self) -> float | None:
        """The share of the time that failures did not cost."""
        return max(0.0, 1 - self.lost_seconds / self.seconds) if self.seconds > 0 else None

    def since(self, earlier: Self) -> Self:
        """The sums from then on. All else is as it is now."""
        if earlier.began != self.began:  # It has been replaced or reset, so all is new.
            return self
        sums = {name: getattr(self, name) - getattr(earlier, name) for name in _SUMS}
        tables = {name: growth(getattr(self, name), getattr(earlier, name)) for name in _TABLES}
        if self.communication_seconds is not None:
            blocked_s = self.communication_seconds - (earlier.communication_seconds or 0)
            sums["communication_seconds"] = blocked_s
        recoveries = tuple(each for each in self.recoveries if each not in earlier.recoveries)
        training = self.training and self.training.since(earlier.training)
        return replace(self, **sums, **tables, recoveries=recoveries, training=training)


_SUMS = (
    *("seconds", "to_host", "to_device", "bytes_paged_in", "bytes_paged_out"),
    *("failures", "replacements", "actor_restarts", "lost_seconds", "collective_seconds"),
)
_TABLES = ("operations", "algorithms", "links", "codecs")
