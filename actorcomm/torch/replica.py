"""A torch module and its optimizer, as the engine sees them."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument
from actorcomm.optim.learner import RuleLearner
from actorcomm.optim.rules import Rule
from actorcomm.telemetry.stopwatch import Stopwatch
from actorcomm.torch.backward import Collector
from actorcomm.torch.buffers import ModuleBuffers, is_dense
from actorcomm.torch.learner import TorchLearner
from actorcomm.torch.parameters import Views, check_model, device_of, name_all
from actorcomm.torch.randomness import Dice
from actorcomm.torch.timing import LayerTimer
from actorcomm.training.replica import Replica
from actorcomm.training.share import Share

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class ModuleReplica(Replica):
    params: Views
    learner: RuleLearner | TorchLearner
    buffers: ModuleBuffers
    passes = ("forward", "backward")
    layer_stopwatch: Stopwatch | None = None  # if the layers are timed
    _timer: LayerTimer | None = None  # of the open micro-batch

    def __init__(
        self, model: Any, optimizer: Any, scheduler: Any, precision: str, is_exact: bool
    ) -> None:
        self.module, self.optimizer = check_model(model), optimizer
        self.params = Views(name_all(self.module, optimizer))
        if isinstance(optimizer, Rule):
            self.learner = RuleLearner(self.params, optimizer, scheduler)
        else:
            self.learner = TorchLearner(self.params, optimizer, scheduler)
        self.buffers = ModuleBuffers(self.module, is_exact)
        norms = torch.nn.modules.batchnorm._BatchNorm  # It refuses one sample.
        self.smallest_batch = 1 + any(isinstance(each, norms) for each in self.module.modules())
        self._half = HALVES.get(precision)
        self._trained = Views({})
        self._find_trained()
        if is_exact and self.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False

    def trained(self) -> Mapping[str, Array]:
        return self._trained

    def named_state(self) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self.module.state_dict()
        return state

    def frozen(self) -> frozenset[str]:
        return frozenset(n for n, each in self.params.tensors.items() if not each.requires_grad)

    def gradient_order(self) -> Sequence[str]:
        return list(self.params)[::-1]

    def layout(self) -> dict[str, str]:
        state = self.named_state()
        buffers = {n: f"{state[n].dtype} {tuple(state[n].shape)}" for n in self.buffers.names}
        return super().layout() | buffers

    def environment(self) -> dict[str, object]:
        if self.device.type == "cuda":
            return {"torch": str(torch.__version__), "GPU": torch.cuda.get_device_name(self.device)}
        return {
            "torch": str(torch.__version__),
            "the instruction set": torch.backends.cpu.get_cpu_capability(),
            "the number of threads": torch.get_num_threads(),
        }

    def begin_step(self) -> None:
        self._find_trained()
        self.buffers.begin_step()
        if isinstance(self.learner, TorchLearner):
            self.learner.threads = torch.get_num_threads()

    @contextlib.contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        self._collector.clear()
        with Dice(seed, self.device).rolling(), self._autocast(True), self._timing():
            yield

    def before_backward(self, loss: Any) -> None:
        if self._timer is not None:
            self._timer.follow(loss)

    def backward(self, loss: Any, weight: float, share: Share) -> None:
        self.buffers.capture()
        share.begin(weight)
        if weight or share.sink.weighs_loss:
            self.before_backward(loss)
            with self._autocast(False):
                self._collector.backward(loss, share)
        if weight:  # A micro-batch without may well be NaN.
            self.buffers.count(share.part)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes, stopwatch, self.layer_stopwatch = self._modes(), self.layer_stopwatch, None
        try:
            self.module.eval()
            with torch.no_grad():
                yield
        finally:
            self._set_modes(modes)
            self.layer_stopwatch = stopwatch

    def export_rest(self) -> dict[str, Any]:
        """With all that a script may switch as training goes on."""
        buffers = dict(self.module.named_buffers())
        sparse = [each for each in buffers.values() if not is_dense(each)]  # taken for constant
        skipped = {*map(id, [*self.params.tensors.values(), *sparse])}
        state = self.module.state_dict(keep_vars=True)
        return {
            "state": {n: each for n, each in state.items() if id(each) not in skipped},
            "transient": {n: b for n, b in buffers.items() if n not in state and is_dense(b)},
            "frozen": sorted(self.frozen()),
            "modes": self._modes(),
        }

    def load_rest(self, state: Mapping[str, Any]) -> None:
        own = self.module.state_dict()
        own.clear()  # It carries the modules' versions.
        own.update(state["state"])
        self.module.load_state_dict(own, strict=False)
        with torch.no_grad():
            for name, buffer in self.module.named_buffers():
                given = state["transient"].get(name)
                is_alike = given is not None and given.shape == buffer.shape  # A cache may grow.
                if is_alike and not torch.equal(buffer, given.to(buffer)):  # It may be expanded.
                    buffer.copy_(given)
        frozen = set(state["frozen"])
        for name, each in self.params.tensors.items():
            each.requires_grad_(name not in frozen)
        self._set_modes(state["modes"])

    def is_out_of_memory(self, error: Exception) -> bool:
        is_hosts = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        return is_hosts or isinstance(error, MemoryError | torch.OutOfMemoryError)

    def _find_trained(self) -> None:
        """In reverse, which is about the order in which backward reaches them."""
        named = self.params.tensors
        groups = getattr(self.optimizer, "param_groups", [{"params": named.values()}])
        wanted = {id(each) for group in groups for each in group["params"] if each.requires_grad}
        trained = {name: named[name] for name in reversed([*named]) if id(named[name]) in wanted}
        if len(trained) < len(wanted):
            raise InvalidArgument(
                "the optimizer has a parameter that neither it nor the model had when the trainer "
                "was made. Make all parameters first, and freeze those that start later."
            )
        if not trained:
            raise InvalidArgument("none of the optimizer's parameters requires a gradient")
        if trained.keys() != self._trained.keys():
            self.device = device_of(trained)
            self.on_gpu = self.device.type == "cuda"
            self._trained, self._collector = Views(trained), Collector(trained)

    def _timing(self) -> contextlib.AbstractContextManager[object]:
        if self.layer_stopwatch is None:
            return contextlib.nullcontext()
        self._timer = LayerTimer(self.module, self.device, self.layer_stopwatch)
        return self._timer.timing()

    def _autocast(self, is_on: bool) -> contextlib.AbstractContextManager[object]:
        if self._half is None:
            return contextlib.nullcontext()
        context: contextlib.AbstractContextManager[object]
        context = torch.autocast(self.device.type, self._half, enabled=is_on)
        return context

    def _modes(self) -> dict[str, bool]:
        return {name: each.training for name, each in self.module.named_modules()}

    def _set_modes(self, modes: Mapping[str, bool]) -> None:
        for name, each in self.module.named_modules():
            each.training = modes.get(name, each.training)
