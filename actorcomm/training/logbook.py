"""Has the leader tell the user's loggers of each step, and its successor of what may be missing.

Every rank keeps what the leader writes. A leader that takes part in a sync has written all that
came before, so only then is that forgotten.
"""

import inspect
import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any

from actorcomm.errors import InvalidArgument, describe_reason
from actorcomm.protocol.messages import LEFT, Member
from actorcomm.rank.communicator import Communicator
from actorcomm.telemetry.figures import TrainingStats
from actorcomm.telemetry.stopwatch import Stopwatch

log = logging.getLogger("actorcomm")

Scalars = dict[str, float]
Logger = Callable[[int, Scalars], object]

MAX_OWN_SCALARS = 10_000  # of the user's, for one step
_PARTS = "seconds/"
_OURS = (
    *("loss", "grad_norm", "learning_rate", "loss_scale"),
    *("samples_per_second", "tokens_per_second", "ranks", "failures", "goodput"),
)


def check_loggers(name: str, given: object) -> tuple[Logger, ...]:
    loggers = tuple(given) if isinstance(given, list | tuple) else (given,)
    for each in loggers:
        if not callable(each) or isinstance(each, type) or inspect.iscoroutinefunction(each):
            raise InvalidArgument(
                f"{name} must be a plain function of a step and its scalars, such as "
                f"actorcomm.TensorBoard(folder), or a list of them; got {each!r}"
            )
    return loggers


def check_scalars(given: object) -> Scalars:
    if not isinstance(given, Mapping) or len(given) > MAX_OWN_SCALARS:
        got = f"{len(given)}" if isinstance(given, Mapping) else repr(given)
        raise InvalidArgument(
            f"scalars must be a dict of at most {MAX_OWN_SCALARS} numbers by name; got {got}"
        )
    return {_check_name(name): _check_number(name, value) for name, value in given.items()}


class Logbook:
    def __init__(
        self, comm: Communicator, loggers: tuple[Logger, ...], every: int, stopwatch: Stopwatch
    ) -> None:
        self._standing, self._meter = comm._engine.standing, comm._tree.meter
        self._loggers, self._every, self._stopwatch = loggers, every, stopwatch
        self._has_failed: set[int] = set()  # the loggers that have been warned of
        self._members: list[Member] = []  # that have the trainer's state. The first one writes.
        self._kept: dict[int, Scalars] = {}  # by step
        self._unsure: set[int] = set()  # the steps among them that may not have been written
        self._floor = 0  # No earlier step is kept whole, so no logger may forget one.
        self._next = 0  # the step that commits next
        self._inherited = [0.0] * 3  # the job's `_totals`, less this rank's own
        self._measured: TrainingStats | None = None  # at the last step that was logged

    def note_step(self, index: int, known: Mapping[str, float | None]) -> None:
        """One that has committed."""
        self._follow_members()
        self._next = index + 1
        if index % self._every == 0:
            scalars = {**known, **self._speed(), **self._health()}
            self._enter(index, {n: float(each) for n, each in scalars.items() if each is not None})

    def add(self, step: int, scalars: Scalars) -> None:
        """The user's own."""
        self._follow_members()
        kept = self._kept.get(step, {})
        if fresh := {name: each for name, each in scalars.items() if name not in kept}:
            self._enter(step, fresh)

    def after_sync(self, step: int) -> None:
        """`step` is the next one, which is an earlier one after a fall back."""
        members, before = self._standing.members, self._members
        has_written = bool(before) and (before[0] in members or not self._has_died(before[0]))
        has_jumped, self._members, self._next = step != self._next, list(members), step
        if has_written:
            self._unsure.clear()
        self._unsure = {each for each in self._unsure if each < step or not has_jumped}
        oldest = min([step - 1, *self._unsure])
        self._floor = min([step, *self._unsure]) if has_jumped else max(self._floor, oldest)
        last = step - has_jumped
        self._kept = {each: kept for each, kept in self._kept.items() if oldest <= each <= last}
        if has_jumped or before[:1] != self._members[:1]:
            self._take_over()

    def export(self) -> dict[str, Any]:
        """For a replacement, which may lead at once."""
        return {
            "members": [tuple(each) for each in self._members],
            "kept": self._kept,
            "unsure": sorted(self._unsure),
            "counts": (self._floor, self._next),
            "totals": self._totals(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._members = [Member(*each) for each in state["members"]]
        self._kept, self._unsure = dict(state["kept"]), set(state["unsure"])
        self._floor, self._next = state["counts"]
        self._inherited = [*map(operator.sub, state["totals"], self._own_totals())]

    # Who writes.

    @property
    def _writes(self) -> bool:
        return self._members[:1] == [self._standing.member]

    def _follow_members(self) -> None:
        """Losses are acknowledged within a step too."""
        before, members = self._members[:1], set(self._standing.members)
        self._members = [each for each in self._members if each in members]
        if before != self._members[:1]:
            self._take_over()

    def _has_died(self, gone: Member) -> bool:
        return self._standing.causes.get(gone.rank) != LEFT

    def _take_over(self) -> None:
        if not self._writes:
            return
        first = max(self._floor, min([self._next, *self._unsure]))
        for number, logger in enumerate(self._loggers):
            if (rewind := getattr(logger, "rewind", None)) is not None:
                self._call(number, rewind, first)
        for step in sorted(self._unsure):
            self._write(step, self._kept[step])

    def _enter(self, step: int, scalars: Scalars) -> None:
        self._kept.setdefault(step, {}).update(scalars)
        self._unsure.add(step)
        if self._writes:
            self._write(step, scalars)

    def _write(self, step: int, scalars: Scalars) -> None:
        for number, logger in enumerate(self._loggers):
            self._call(number, logger, step, dict(scalars))

    def _call(self, number: int, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            if number not in self._has_failed:
                self._has_failed.add(number)
                log.warning(
                    "the logger %r failed at step %s with %s. Training goes on, and so do the "
                    "calls, but this rank will not warn of it again.",
                    *(self._loggers[number], arguments[0], describe_reason(error)),
                )

    # The figures.

    def _speed(self) -> Scalars:
        """Over the steps since the last one that was logged."""
        earlier, self._measured = self._measured, self._stopwatch.read(1)
        if (steps := self._measured and self._measured.since(earlier)) is None:
            return {}
        speed = {f"{_PARTS}{part}": seconds / steps.steps for part, seconds in steps.parts.items()}
        for name, count in ("samples", steps.samples), ("tokens", steps.tokens):
            if count is not None and steps.seconds > 0:
                speed[f"{name}_per_second"] = count / steps.seconds
        return speed

    def _health(self) -> dict[str, float | None]:
        seconds, lost_s, failures = self._totals()
        goodput = max(0.0, 1 - lost_s / seconds) if seconds > 0 else None
        return {"ranks": len(self._members), "failures": failures, "goodput": goodput}

    def _totals(self) -> list[float]:
        """The job's seconds, lost seconds and failures."""
        return [*map(operator.add, self._inherited, self._own_totals())]

    def _own_totals(self) -> tuple[float, ...]:
        meter = self._meter
        return meter.seconds_at(meter.now()), meter.lost_s, meter.failures


def _check_name(name: object) -> str:
    if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
        raise InvalidArgument(f"a scalar's name must be text, and not empty; got {name!r}")
    if name in _OURS or name.startswith(_PARTS):
        raise InvalidArgument(
            f"the trainer logs {name!r} itself; choose another name, such as {'test/' + name!r}"
        )
    return str(name)


def _check_number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidArgument(f"the scalar {name!r} must be one number; got {value!r}")
