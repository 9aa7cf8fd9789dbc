"""Divides a trainer's time among the parts of its steps."""

import time
from collections import deque
from collections.abc import Mapping

from actorcomm.telemetry.figures import WORK, LayerTimes, Part, Timing, TrainingStats
from actorcomm.telemetry.history import MAX_SAMPLES, History
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.ring import Kind


class Stopwatch:
    """Time spent blocked in an operation is communication, in whatever part that happens."""

    def __init__(self, meter: Meter) -> None:
        self.history = History()
        self.layers: dict[str, LayerTimes] = {}
        self.memory: Mapping[str, int] = {}
        self.counts_tokens = False
        self.baseline: tuple[TrainingStats | None, float] | None = None  # a reset, and its time
        self._meter, self._began = meter, time.time()
        self._part: Part | None = None  # None between two calls of steps()
        self._parts: dict[Part, float] = {"communication": 0.0}
        self._since = self._exposed_s = self._all_work_s = self._step_began = 0.0
        self._work_s = 0.0  # before this attempt at a step
        self._totals: tuple[int, int, int, float, dict[Part, float], int] | None = None
        self._starts: deque[tuple[int, float, float]] = deque(maxlen=MAX_SAMPLES)

    def start(self) -> None:
        """What has passed since the last step belongs to none."""
        self._parts = dict(self._totals[4]) if self._totals else {"communication": 0.0}
        self._since = self._step_began = self._meter.now()
        self._part, self._exposed_s = "other", self._meter.exposed_at(self._since)
        self._all_work_s = self._meter.work_s

    def stop(self) -> None:
        self._part = None

    def enter(self, part: Part) -> None:
        if (current := self._part) is None:
            return
        meter, parts = self._meter, self._parts
        now = meter.now()
        elapsed, exposed_s = now - self._since, meter.exposed_at(now)
        blocked = min(max(exposed_s - self._exposed_s, 0.0), elapsed)
        own = elapsed - blocked
        if current == "other" and (others := min(meter.work_s - self._all_work_s, own)) > 0:
            parts["other trainers"], own = parts.get("other trainers", 0.0) + others, own - others
        elif current in WORK:
            meter.work_s += own
        parts[current] = parts.get(current, 0.0) + own
        parts["communication"] += blocked
        self._all_work_s = meter.work_s
        if meter.ring is not None and current != "other":
            meter.ring.add(Kind.COMPUTE, current, self._since, now)
        self._part, self._since, self._exposed_s = part, now, exposed_s

    def begin_step(self, index: int) -> None:
        """One that has been taken before loses the time since then."""
        meter, starts = self._meter, self._starts
        if self._part is None:
            self.start()
        now, lost_s = meter.now(), meter.lost_s
        while starts and starts[-1][0] >= index:
            _, began, lost_then_s = starts.pop()
            meter.lost_s = max(lost_s, lost_then_s + now - began)
        starts.append((index, now, meter.lost_s))
        self._work_s = self._sum_work()

    def discard_work(self) -> None:
        """This step's, which is to be done again."""
        self.enter("other")
        before, self._work_s = self._work_s, self._sum_work()
        self._meter.lost_s += self._work_s - before

    def end_step(self, index: int, samples: int, own_samples: int, tokens: float) -> None:
        self.enter("other")
        self._meter.span(Kind.STEP, f"step {index}", self._step_began, self._since)
        self._step_began, parts = self._since, dict(self._parts)
        steps, all_before, own_before, tokens_before = (self._totals or (0, 0, 0, 0.0))[:4]
        samples, tokens = all_before + samples, tokens_before + tokens
        self._totals = steps + 1, samples, own_before + own_samples, tokens, parts, own_samples
        if self.history.is_due(seconds := sum(parts.values())):
            self.history.add(seconds, samples, tokens)

    def unblocked_now(self) -> float:
        """A clock that stands still while the program is blocked in an operation."""
        return (now := self._meter.now()) - self._meter.exposed_at(now)

    def note_layer(self, name: str, forward_s: float, backward_s: float | None) -> None:
        """One call of it."""
        known = self.layers.get(name, LayerTimes())
        forward, backward = _with(known.forward, forward_s), _with(known.backward, backward_s)
        self.layers[name] = LayerTimes(forward, backward)

    def read(self, samples_kept: int = MAX_SAMPLES) -> TrainingStats | None:
        """From any thread."""
        if (totals := self._totals) is None:
            return None
        steps, samples, own, tokens, parts, share = totals
        counted, history = tokens if self.counts_tokens else None, self.history.last(samples_kept)
        return TrainingStats(
            steps, samples, own, {**parts}, share, counted, {**self.layers}, history, self._began
        )

    def _sum_work(self) -> float:
        return sum([self._parts.get(part, 0.0) for part in WORK])


def _with(timing: Timing | None, seconds: float | None) -> Timing | None:
    if seconds is None:
        return timing
    call = Timing(1, seconds, seconds, seconds)
    return call if timing is None else timing + call
