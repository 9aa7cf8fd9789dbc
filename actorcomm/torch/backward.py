"""Moves each gradient into the step's sum as soon as backward has made it."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from actorcomm.torch.parameters import view_of
from actorcomm.training.share import Share


class Collector:
    """Its hooks do nothing outside `backward`, and go when it does."""

    def __init__(self, trained: Mapping[str, Any]) -> None:
        self._trained = trained
        self._share: Share | None = None
        self._repeated: set[str] = set()  # Reentrant checkpointing gives some several gradients.
        hooks = [
            each.register_post_accumulate_grad_hook(partial(_on_gradient, weakref.ref(self), name))
            for name, each in trained.items()
        ]
        weakref.finalize(self, _remove, hooks)

    def clear(self) -> None:
        for each in self._trained.values():
            each.grad = None

    def backward(self, loss: Any, share: Share) -> None:
        if share.loss_scale != 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * share.loss_scale
            for each in self._trained.values():
                if each.grad is not None:  # from a backward() of the user's own
                    each.grad *= share.loss_scale
        self._share = share
        try:
            loss.backward()
        finally:
            self._share = None
        late = [name for name, each in self._trained.items() if each.grad is not None]
        if any(map(share.flight.is_gone, late)):
            share.flight.recall()
        for name in late:
            self._move(name, share, is_final=False)

    def take(self, name: str) -> None:
        if (share := self._share) is None or self._trained[name].grad is None:
            return
        if share.flight.is_gone(name):
            self._repeated.add(name)
        else:
            self._move(name, share, is_final=name not in self._repeated)

    def _move(self, name: str, share: Share, is_final: bool) -> None:
        parameter = self._trained[name]
        gradient = (
            parameter.grad if parameter.grad.layout is torch.strided else parameter.grad.to_dense()
        )
        share.add(name, view_of(gradient, name), is_final)
        share.sums.hold(gradient)
        parameter.grad = None


def _on_gradient(collector: "weakref.ref[Collector]", name: str, parameter: Any) -> None:
    if (alive := collector()) is not None:
        alive.take(name)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
