"""One stage's work on the chunks of one batch: forward, backward, and its gradients' sums."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from actorcomm.errors import Mismatch
from actorcomm.torch.parallel.building import draw_seeds
from actorcomm.torch.parallel.mesh import Axis
from actorcomm.torch.parallel.nests import mapped, refilled, tensors_in
from actorcomm.torch.parallel.relay import Relay
from actorcomm.torch.randomness import Dice


class Pass:
    """Gradients are kept apart from `.grad`, and include the loss `scale`, until `hand_over`."""

    def __init__(
        self, layers: Sequence[Any], axis: Axis, relay: Relay, chunks: int, device: Any
    ) -> None:
        self._layers, self._relay, self._device = layers, relay, device
        self._stage, self._is_last = axis.index, axis.index == axis.size - 1
        self._scale = axis._mesh._loss_scale
        self._seeds = draw_seeds(axis.size * chunks)[axis.index :: axis.size]
        trained = (each for layer in layers for each in layer.parameters() if each.requires_grad)
        self._sums: dict[Any, Any] = dict.fromkeys(trained)
        self._live: dict[int, tuple[list[Any], list[Any]]] = {}  # inputs and outputs, by chunk

    def forward(self, chunk: int, x: Any, finish: Callable[[Any], Any]) -> Any:
        """On the last stage, the result is what `finish` makes of the output."""
        x, inputs = self._receive() if self._stage else (x, [])
        with Dice(self._seeds[chunk], self._device).rolling():
            for layer in self._layers:
                x = layer(x)
            x = finish(x) if self._is_last else x
        tensors = tensors_in(x)
        if torch.is_grad_enabled():
            self._live[chunk] = inputs, [each for each in tensors if each.requires_grad]
        x = mapped(torch.Tensor.detach, x)
        if self._is_last:
            return x
        self._relay.send((x, [each.requires_grad for each in tensors]), self._stage + 1, "forward")
        return None

    def backward(self, chunk: int) -> None:
        inputs, outputs = self._live.pop(chunk)
        if self._is_last:
            given = [torch.full_like(loss, self._scale) for loss in outputs]
        else:
            given = self._relay.receive(self._stage + 1, "backward")
        pairs = [(y, g.to(y.device)) for y, g in zip(outputs, given, strict=True) if g is not None]
        wanted = [*inputs, *self._sums]
        found = [None] * len(wanted)
        if pairs and wanted:
            roots, seeds = zip(*pairs, strict=True)
            with torch.autocast(self._device.type, enabled=False):
                found = [*torch.autograd.grad(roots, wanted, seeds, allow_unused=True)]
        if self._stage:
            self._relay.send(mapped(_dense, found[: len(inputs)]), self._stage - 1, "backward")
        for parameter, gradient in zip(self._sums, found[len(inputs) :], strict=True):
            if gradient is not None:
                self._sums[parameter] = _add(self._sums[parameter], gradient)

    def sum_tied(self, parameter: Any, stages: Sequence[int]) -> None:
        """All add in the same order, so their copies keep the same bits."""
        own, total = mapped(_dense, self._sums.get(parameter)), None
        for stage in stages:
            if stage != self._stage:
                self._relay.send(own, stage, "tied")
        for stage in stages:
            if (
                term := own if stage == self._stage else self._relay.receive(stage, "tied")
            ) is None:
                continue
            if term.shape != parameter.shape:
                raise Mismatch(
                    f"a tied weight has the shape {tuple(parameter.shape)} on stage {self._stage} "
                    f"and {tuple(term.shape)} on stage {stage}; split both layers, or neither"
                )
            total = _add(total, term.to(parameter.device))
        if parameter in self._sums:
            self._sums[parameter] = total

    def hand_over(self, loss: Any) -> Any:
        """A node for each parameter, so that backward frees each sum as it passes it on."""
        for parameter, total in self._sums.items():
            if total is not None:
                loss = _Handover.apply(loss, parameter, total, self._scale)
        return loss

    def _receive(self) -> tuple[Any, list[Any]]:
        x, needs = self._relay.receive(self._stage - 1, "forward")
        tensors = [
            each.to(self._device).requires_grad_(need and torch.is_grad_enabled())
            for each, need in zip(tensors_in(x), needs, strict=True)
        ]
        # A layer may work in place, which a leaf does not allow.
        usable = [each.clone() if each.requires_grad else each for each in tensors]
        return refilled(x, usable), [each for each in tensors if each.requires_grad]


class _Handover(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, loss: Any, parameter: Any, total: Any, scale: float) -> Any:
        context.save_for_backward(total)
        context.scale = scale
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, incoming: Any) -> Any:
        return incoming, context.saved_tensors[0] * (incoming / context.scale), None, None


def _dense(gradient: Any) -> Any:
    return gradient.to_dense()


def _add(total: Any, term: Any) -> Any:
    if total is None:  # A copy, since autograd may have given the same tensor to others.
        return term.to(torch.promote_types(term.dtype, torch.float32), copy=True)
    return term.to(total.dtype) + total if total.is_sparse else total.add_(term)
