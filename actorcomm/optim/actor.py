"""The optimizer actor: it owns the optimizer state, and makes every update."""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from actorcomm.actors import Actor, Worker
from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import working_on
from actorcomm.errors import Refuse, describe_reason
from actorcomm.optim.rules import Moments, Rule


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
                _import(model, state)
                return None


def _update(model: Model, update: Update) -> None:
    try:
        with working_on(model.params.values()):
            norm = update.scale * math.sqrt(kernels.sum_of_squares(update.gradients.values()))
            scale = update.scale
            if update.clip_norm is not None:
                scale *= min(1.0, update.clip_norm / (norm + 1e-6))
            for name, gradient in update.gradients.items():
                moments = model.moments.setdefault(name, {})
                update.rule.apply(model.params[name], gradient, float(scale), moments, update.count)
    except BaseException as error:
        model.torn_by = error
        raise
    model.updates, model.grad_norm = update.count, norm


def _import(model: Model, state: Mapping[str, Any]) -> None:
    """The donor's arrays may be on the other side of the bus."""
    with working_on([*model.params.values(), *state["params"].values()]):
        for name, weights in model.params.items():
            sides.copy(weights, state["params"][name])
        model.moments = {
            name: {
                kind: sides.convert(moment, gpu=sides.on_gpu(model.params[name]))
                for kind, moment in moments.items()
            }
            for name, moments in state["moments"].items()
        }
    model.updates = state["updates"]
