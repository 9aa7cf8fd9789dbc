"""Times each call of a model's layers, and the nodes that it added to autograd's graph.

A thread numbers those nodes as it makes them, so a call owns a range of numbers, whatever it takes
and returns. No tensor is wrapped, and the modules themselves get no hook.
"""

import contextlib
import threading
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from actorcomm.compression.codec import require_flag
from actorcomm.errors import InvalidArgument
from actorcomm.telemetry.stopwatch import Stopwatch


class _Call(NamedTuple):
    layer: str
    seconds: float
    nodes: range


def check_timing(model: Any, time_layers: object) -> None:
    require_flag("time_layers", time_layers)
    parts = model.modules() if time_layers and isinstance(model, torch.nn.Module) else ()
    if any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in parts):
        raise InvalidArgument(
            "time_layers cannot go with torch.compile, which fuses the layers; leave one out"
        )


class LayerTimer:
    """Of one micro-batch."""

    def __init__(self, model: Any, device: Any, stopwatch: Stopwatch) -> None:
        self._names = {id(each): name for name, each in model.named_modules() if name}
        self._names = self._names or {id(model): type(model).__name__}
        self._device, self._stopwatch, self._thread = device, stopwatch, threading.get_ident()
        self._open: list[tuple[int, float, int]] = []  # a module's id, the time and the next node
        self._calls: list[_Call] = []
        self._in_backward = False
        self._recomputed_s = 0.0
        self._began: dict[int, float] = {}  # by node
        self._node_seconds: dict[int, float] = {}

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        with (
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield
        self._report()

    def follow(self, loss: Any) -> None:
        """Just before its backward."""
        self._in_backward, seen, ahead = True, set(), [loss.grad_fn]
        while ahead:
            if (node := ahead.pop()) is None or node in seen or hasattr(node, "variable"):
                continue  # A parameter's own node is where the trainer takes its gradient.
            seen.add(node)
            node.register_prehook(partial(self._enter_node, node._sequence_nr()))
            node.register_hook(partial(self._leave_node, node._sequence_nr()))
            ahead += [each for each, _ in node.next_functions]

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return self._stopwatch.unblocked_now()

    def _enter(self, module: Any, arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_ours(module):
            self._open.append((id(module), self._now(), torch.autograd._get_sequence_nr()))

    def _leave(self, module: Any, arguments: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not (self._is_ours(module) and self._open):
            return
        key, began, first = self._open.pop()
        seconds = self._now() - began
        if not self._in_backward:
            nodes = range(first, torch.autograd._get_sequence_nr())
            self._calls.append(_Call(self._names[key], seconds, nodes))
        elif not self._open:  # It would be charged to whichever node first needs its result.
            self._recomputed_s += seconds

    def _is_ours(self, module: Any) -> bool:
        """On a GPU, backward has a thread of its own."""
        is_in_turn = self._in_backward or threading.get_ident() == self._thread
        return is_in_turn and id(module) in self._names

    def _enter_node(self, number: int, gradients: Any) -> None:
        self._began[number] = self._now() - self._recomputed_s

    def _leave_node(self, number: int, inputs: Any, outputs: Any) -> None:
        self._node_seconds[number] = self._now() - self._recomputed_s - self._began[number]

    def _report(self) -> None:
        numbers = sorted(self._node_seconds)
        for layer, seconds, nodes in self._calls:
            own = numbers[bisect_left(numbers, nodes.start) : bisect_left(numbers, nodes.stop)]
            backward_s = sum(map(self._node_seconds.__getitem__, own)) if own else None
            self._stopwatch.note_layer(layer, seconds, backward_s)
