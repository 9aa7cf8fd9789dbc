"""The optimizer actor: it owns the optimizer state, and makes every update."""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from actorcomm.actors import Actor, Worker
from actorcomm.arrays import kernels
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import working_on
from actorcomm.errors import Refuse, describe_reason
from actorcomm.optim.learner import Learner


@dataclass
class Model:
    """One trainer's learner, and how its last update went."""

    learner: Learner
    updates: int = 0
    grad_norm: float = math.nan
    torn_by: BaseException | None = None


class Register(msgspec.Struct, frozen=True):
    """Answered with the `Model`, which is kept for as long as the sender keeps that answer."""

    model: int
    learner: Learner


class Update(msgspec.Struct, frozen=True):
    """Apply `scale * gradients` as this process's update number `count`. Answered with their norm.

    With `skips_overflow`, nothing changes unless that is finite.
    """

    model: int
    count: int
    gradients: Mapping[str, Array]
    scale: float
    clip_norm: float | None = None
    skips_overflow: bool = False
    sum_of_squares: float | None = None  # of the whole gradient, where these are a part of it


class Export(msgspec.Struct, frozen=True):
    """Answered with the weights and the optimizer state, not copied."""

    model: int


class Import(msgspec.Struct, frozen=True):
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
            return self._models.setdefault(message.model, Model(message.learner))
        model = self._models[message.model]
        if model.torn_by is not None:
            raise Refuse(
                f"an update failed half way ({describe_reason(model.torn_by)}), so this rank's "
                "weights are torn. Let it exit: its replacement takes a peer's."
            ) from model.torn_by
        try:
            return _act(model, message)
        except BaseException as error:
            model.torn_by = error
            raise


def _act(model: Model, message: Update | Export | Import) -> Any:
    match message:
        case Update():
            if message.count > model.updates:
                model.grad_norm = _update(model.learner, message)
                model.updates = message.count
            return model.grad_norm
        case Export():
            return model.learner.export()
        case Import(_, state):
            model.learner.load(state)
            return None


def _update(learner: Learner, update: Update) -> float:
    gradients, scale = update.gradients, update.scale
    with working_on(gradients.values()), np.errstate(all="ignore"):
        if (squares := update.sum_of_squares) is None:
            squares = kernels.sum_of_squares(gradients.values()) if gradients else 0.0
        norm = scale * math.sqrt(squares)
        if update.clip_norm is not None:
            scale *= min(update.clip_norm / (norm + 1e-6), 1.0)
        if math.isfinite(norm) or not update.skips_overflow:
            learner.update(gradients, float(scale))
    return norm
