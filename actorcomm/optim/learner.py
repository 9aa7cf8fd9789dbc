"""Weights together with what updates them. Only the optimizer actor calls one that is in use."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import working_on
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.optim.rules import Moments, Rule

Schedule = Callable[[int], float]  # from the number of updates so far to the learning rate


class Learner(Protocol):
    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        """Apply `scale * gradients`, which it may overwrite. Parameters without one stay."""

    def export(self) -> dict[str, Any]:
        """The weights and the optimizer's state, not copied."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Become the one that exported this, and keep none of its memory."""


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
        self.moments: dict[str, Moments] = {}
        self._counts: dict[str, int] = {}  # One that a step did not use falls behind, as in torch.
        self._updates = 0
        self._follow_schedule()

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        for name, gradient in gradients.items():
            count = self._counts[name] = self._counts.get(name, 0) + 1
            moments = self.moments.setdefault(name, {})
            self.rule.apply(self.params[name], gradient, scale, moments, count)
        self._updates += 1
        self._follow_schedule()

    def export(self) -> dict[str, Any]:
        return {
            "params": dict(self.params),
            "moments": self.moments,
            "counts": self._counts,
            "updates": self._updates,
            "settings": dataclasses.asdict(self.rule),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        load_weights(self.params, state["params"])
        with working_on(self.params.values()):
            self.moments = {
                name: {kind: copy_beside(self.params[name], each) for kind, each in kept.items()}
                for name, kept in state["moments"].items()
            }
        self._counts, self._updates = dict(state["counts"]), state["updates"]
        vars(self.rule).update(state["settings"])

    def _follow_schedule(self) -> None:
        if self._schedule is not None:
            rate = self._schedule(self._updates)
            vars(self.rule)["lr"] = require_number("the scheduler's learning rate", rate, 0)


def load_weights(params: Mapping[str, Array], given: Mapping[str, Any]) -> None:
    """They may be on the other side of the bus."""
    arrays = {name: as_array(given[name], name) for name in params}
    with working_on([*params.values(), *arrays.values()]):
        for name, weights in params.items():
            sides.copy(weights, arrays[name])


def copy_beside(other: Array, array: Array) -> Array:
    copy = sides.empty(array.shape, array.dtype, sides.on_gpu(other))
    sides.copy(copy, array)
    return copy
