"""Moves each gradient into the step's sum as soon as backward has made it."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from actorcomm.torch.parameters import on_torchs_stream, view_of
from actorcomm.training.share import Share


class Collector:
    """Its hooks do nothing outside `backward`, and go when it does."""

    def __init__(self, trained: Mapping[str, Any]) -> None:
        self._trained = trained
        self._share: Share | None = None
        self._repeated: set[str] = set()  # Reentrant checkpointing gives some several gradients.
        self._late: list[tuple[str, Any]] = []
        hooks = [
            each.register_post_accumulate_grad_hook(partial(_on_gradient, weakref.ref(self), name))
            for name, each in trained.items()
        ]
        weakref.finalize(self, _remove, hooks)

    def clear(self) -> None:
        for each in self._trained.values():
            each.grad = None

    def backward(self, loss: Any, share: Share) -> None:
        if (factor := share.loss_factor) != 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
            for each in self._trained.values():
                if each.grad is not None:  # from a backward() of the user's own
                    each.grad *= factor
        self._share, self._late = share, []
        try:
            loss.backward()
        finally:
            late, self._share, self._late = self._late, None, []
        late += [(name, self._pop(name)) for name, p in self._trained.items() if p.grad is not None]
        if any(share.sink.is_gone(name) for name, _ in late):
            share.sink.recall()
        for name, gradient in late:
            _add(share, name, gradient, is_final=False)

    def take(self, name: str) -> None:
        if (share := self._share) is None or self._trained[name].grad is None:
            return
        if share.sink.is_gone(name):
            self._repeated.add(name)
            self._late.append((name, self._pop(name)))  # One by one, as exact sums need them.
        else:
            _add(share, name, self._pop(name), is_final=name not in self._repeated)

    def _pop(self, name: str) -> Any:
        gradient, self._trained[name].grad = self._trained[name].grad, None
        return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _add(share: Share, name: str, gradient: Any, is_final: bool) -> None:
    """On torch's own stream, so that torch may reuse the gradient's memory at once."""
    if gradient.is_cpu:
        share.sink.recycle(name, values := view_of(gradient, name))
        share.add(name, values, is_final)
        return
    with on_torchs_stream(gradient.device):
        share.add(name, view_of(gradient, name), is_final)


def _on_gradient(collector: "weakref.ref[Collector]", name: str, parameter: Any) -> None:
    if (alive := collector()) is not None:
        alive.take(name)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
