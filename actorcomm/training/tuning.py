"""Chooses the codec and the bucket size by trial. Pure, and the same on all ranks."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from actorcomm.compression.codec import Codec, require_share
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument, require_count

SETTLING_STEPS = 2  # A step's time is known one step later, and a trial's first one is slow.
WORTHWHILE = 0.97  # of the time of an earlier candidate


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """For a trainer's `tune=`: what it may change as it measures. None or an empty list leaves that
    alone.

    The size of a micro-batch moves within its bounds, once in `every` steps, until `utilisation` of
    the memory is in use. Each of the `codecs` and `bucket_bytes` is tried for `trial_steps`.
    """

    micro_batch: tuple[int, int] | None = (8, 128)
    utilisation: float = 0.85
    every: int = 100
    bucket_bytes: Sequence[int] = (25 << 20, 4 << 20, 1 << 20, 100 << 20)
    codecs: Sequence[Codec | str | None] = ()
    trial_steps: int = 10

    def __post_init__(self) -> None:
        if (bounds := self.micro_batch) is not None:
            if not isinstance(bounds, tuple | list) or len(bounds) != 2:
                raise InvalidArgument(f"micro_batch must be (least, most); got {bounds!r}")
            require_count("the most", bounds[1], require_count("the least", bounds[0], 1))
        require_share("utilisation", self.utilisation)
        require_count("every", self.every, 1)
        require_count("trial_steps", self.trial_steps, 1)
        sizes = (require_count("each size", n, 1) for n in self._listed("bucket_bytes"))
        codecs = (None if each is None else as_codec(each) for each in self._listed("codecs"))
        vars(self).update(bucket_bytes=tuple(sizes), codecs=tuple(codecs))

    def __str__(self) -> str:
        codecs = ", ".join(map(str, self.codecs))
        return f"({self.every}, {self.trial_steps}, {self.bucket_bytes}, [{codecs}])"

    def _listed(self, name: str) -> Sequence[Any]:
        if not isinstance(value := getattr(self, name) or (), tuple | list):
            raise InvalidArgument(f"{name} must be a list of candidates; got {value!r}")
        return value


@dataclass
class Progress:
    """How far a search has come. It is plain, so that it can be handed over."""

    chosen: dict[str, int] = field(default_factory=dict)
    medians: list[float] = field(default_factory=list)  # of the knob that is on trial
    times: list[float] = field(default_factory=list)  # of its candidate
    size: int = 0  # of the job, when the search began
    steps_at_other_size: int = 0


class Search:
    """Tries one knob's candidates in turn, keeps the fastest, and goes on to the next knob.

    It starts again once the job has had another number of ranks for `every` steps.
    """

    def __init__(self, tuning: Tuning) -> None:
        knobs = {"codec": tuning.codecs, "bucket_bytes": tuning.bucket_bytes}
        self._knobs: dict[str, Sequence[Any]] = {name: each for name, each in knobs.items() if each}
        self._tuning, self.progress = tuning, Progress()

    def setting(self, knob: str, otherwise: Any) -> Any:
        if knob not in self._knobs:
            return otherwise
        on_trial = len(self.progress.medians) if knob == self._open_knob else 0
        return self._knobs[knob][self.progress.chosen.get(knob, on_trial)]

    def record(self, seconds: float, size: int) -> str | None:
        """Take the time of the step before the last. Returns the decision, if it has made one."""
        progress = self.progress
        progress.size = progress.size or size
        progress.steps_at_other_size = (progress.steps_at_other_size + 1) * (size != progress.size)
        if progress.steps_at_other_size >= self._tuning.every and self._knobs:
            self.progress = Progress(size=size)
            return f"tuning again, now that there are {size} ranks"
        if (knob := self._open_knob) is None:
            return None
        progress.times.append(seconds)
        if len(progress.times) == SETTLING_STEPS + self._tuning.trial_steps:
            progress.medians.append(statistics.median(progress.times[SETTLING_STEPS:]))
            progress.times = []
        return self._choose(knob) if len(progress.medians) == len(self._knobs[knob]) else None

    @property
    def _open_knob(self) -> str | None:
        return next((knob for knob in self._knobs if knob not in self.progress.chosen), None)

    def _choose(self, knob: str) -> str:
        candidates, medians, best = self._knobs[knob], self.progress.medians, 0
        for number, median in enumerate(medians):
            if median < WORTHWHILE * medians[best]:
                best = number
        self.progress.chosen[knob], self.progress.medians = best, []
        tried = (f"{1e3 * s:.1f} ms with {c}" for c, s in zip(candidates, medians, strict=True))
        return f"chose {knob}={candidates[best]}; a step took {', '.join(tried)}"
