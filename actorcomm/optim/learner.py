"""Weights together with what updates them. Only the optimizer actor calls one that is in use."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import working_on
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.optim.rules import Rule

Schedule = Callable[[int], float]  # from the number of updates so far to the learning rate


class Stretch(NamedTuple):
    """A parameter or a part of one, with what it takes to update that."""

    name: str
    weights: Array
    gradient: Array
    moments: dict[str, Any]


class Learner(Protocol):
    """Its state has `params` and `moments`, both by name, and `settings`."""

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        """Apply `scale * gradients`, which it may overwrite. Parameters without one stay."""

    def export(self) -> dict[str, Any]:
        """Nothing is copied."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Keep none of its memory. Parameters that it lacks stay, as do settings if it has None."""


class RuleLearner:
    """One of our rules, on arrays that it updates in place."""

    def __init__(
        self, params: Mapping[str, Array], rule: Rule, schedule: Schedule | None = None
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise InvalidArgument(
                "with one of our optimizers, scheduler is a function from the number of updates "
                f"so far to the learning rate; got {schedule!r}"
            )
        self.params, self.rule, self._schedule = params, rule, schedule
        self.moments: dict[str, dict[str, Any]] = {}
        self._updates = -1
        self.advance()

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        moments = self.moments
        self.apply(
            [
                Stretch(n, self.params[n], g, moments.setdefault(n, {}))
                for n, g in gradients.items()
            ],
            scale,
        )
        self.advance()

    def apply(self, stretches: Sequence[Stretch], scale: float) -> None:
        for _, weights, gradient, moments in stretches:
            # Each has a count of its own, since a step may not use it.
            moments["step"] = count = moments.get("step", 0) + 1
            self.rule._apply(weights, gradient, scale, moments, count)

    def advance(self) -> None:
        """After an update's last `apply`."""
        self._updates += 1
        if self._schedule is not None:
            rate = self._schedule(self._updates)
            self.rule.lr = require_number("the scheduler's learning rate", rate, 0)

    def export(self) -> dict[str, Any]:
        settings = {"rule": dataclasses.asdict(self.rule), "updates": self._updates}
        return {"params": dict(self.params), "moments": self.moments, "settings": settings}

    def load(self, state: Mapping[str, Any]) -> None:
        load_weights(self.params, state["params"])
        with working_on(self.params.values()):
            self.moments = {
                name: {kind: copy_beside(self.params[name], each) for kind, each in kept.items()}
                for name, kept in state["moments"].items()
            }
        if (settings := state["settings"]) is not None:
            self._updates = settings["updates"]
            vars(self.rule).update(settings["rule"])


def load_weights(params: Mapping[str, Array], given: Mapping[str, Any]) -> None:
    """They may be on the other side of the bus."""
    pairs = [(params[name], as_array(each, name)) for name, each in given.items()]
    with working_on(array for pair in pairs for array in pair):
        for weights, array in pairs:
            sides.copy(weights, array)


def copy_beside(other: Any, value: Any) -> Any:
    """A copy of an array or a tensor, on the other's side of the bus. All else is left as it is."""
    if foreign.is_tensor(value):
        return value.detach().clone()
    if not hasattr(value, "dtype"):
        return value
    copy = sides.empty(value.shape, value.dtype, sides.on_gpu(other))
    sides.copy(copy, value)
    return copy
