"""The optimizer actor: it owns the optimizer state, and makes every update."""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actorcomm.actors import Actor, Worker
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import Refuse, describe_reason
from actorcomm.optim.rules import Moments, Rule

_NORM_BLOCK = 1 << 16


@dataclass
class Model:
    """One trainer's weights, and the optimizer state that goes with them."""

    params: Mapping[str, Array]
    moments: dict[str, Moments] = field(default_factory=dict)
    updates: int = 0
    grad_norm: float = math.nan
    torn_by: BaseException | None = None


@dataclass(frozen=True, slots=True)
class Register:
    """Answered with the `Model`, which is kept for as long as the sender keeps that answer."""

    model: int
    params: Mapping[str, Array]


@dataclass(frozen=True, slots=True)
class Update:
    """Apply `scale * gradients` as update number `count`. Answered with their norm."""

    model: int
    count: int
    gradients: Mapping[str, Array]
    scale: float
    clip_norm: float | None
    rule: Rule


@dataclass(frozen=True, slots=True)
class Export:
    """Answered with the weights and the optimizer state, not copied."""

    model: int


@dataclass(frozen=True, slots=True)
class Import:
    model: int
    state: Mapping[str, Any]


Message = Register | Update | Export | Import


class Optimizer(Actor[Message]):
    """A restart loses nothing: the models are the supervisor's, and any message may come twice.

    A kill cannot tear an update, since the worker finishes it. An exception can, and from then on
    the model is refused, so that the rank fails and its replacement takes a peer's.
    """

    def __init__(self, models: MutableMapping[int, Model], worker: Worker) -> None:
        self._models, self._worker = models, worker

    async def handle(self, message: Message) -> Any:
        return await self._worker.run(self._serve, message)

    def _serve(self, message: Message) -> Any:
        if isinstance(message, Register):
            return self._models.setdefault(message.model, Model(message.params))
        model = self._models[message.model]
        if model.torn_by is not None:
            raise Refuse(
                f"an update failed half way ({describe_reason(model.torn_by)}), so this rank's "
                "weights are torn. Let it exit: its replacement takes a peer's."
            ) from model.torn_by
        match message:
            case Update():
                if message.count > model.updates:
                    _update(model, message)
                return model.grad_norm
            case Export():
                params = dict(model.params)
                return {"params": params, "moments": model.moments, "updates": model.updates}
            case Import(_, state):
                for name, weights in model.params.items():
                    weights[...] = state["params"][name]
                model.moments, model.updates = state["moments"], state["updates"]
                return None


def _update(model: Model, update: Update) -> None:
    try:
        norm = update.scale * math.sqrt(sum(map(_sum_of_squares, update.gradients.values())))
        scale = update.scale
        if update.clip_norm is not None:
            scale *= min(1.0, update.clip_norm / (norm + 1e-6))
        for name, gradient in update.gradients.items():
            gradient *= scale
            moments = model.moments.setdefault(name, {})
            update.rule.update(model.params[name], gradient, moments, update.count)
    except BaseException as error:
        model.torn_by = error
        raise
    model.updates, model.grad_norm = update.count, norm


def _sum_of_squares(gradient: Array) -> float:
    # Not BLAS, whose sum depends on its number of threads: all ranks must clip alike.
    flat = gradient.reshape(-1)
    blocks = (flat[start : start + _NORM_BLOCK] for start in range(0, flat.size, _NORM_BLOCK))
    return sum(float(np.square(block, dtype=np.float64).sum()) for block in blocks)
