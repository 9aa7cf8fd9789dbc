"""A rank's copy of the model, as the engine sees it: a dict of arrays, or a torch module."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from actorcomm.arrays import loops
from actorcomm.arrays.dtypes import Array
from actorcomm.optim.learner import Learner
from actorcomm.optim.rules import Rule
from actorcomm.telemetry.figures import Part

Context = contextlib.AbstractContextManager[object]


class Buffers:
    """State that computing changes, such as BatchNorm's. This class stands for none.

    Each micro-batch starts from the step's, and the step ends with the mean of what they left.
    """

    names: Sequence[str] = ()

    def rewind(self) -> None:
        """Give them the values that the step began with."""

    def reset(self) -> None:
        """Forget what this step's micro-batches have left."""

    def moved(self) -> Collection[str]:
        """Those that this rank's micro-batches may have changed."""
        return ()

    def pack(self, names: Sequence[str], leads: bool) -> Array:
        """This rank's part in their new values, as a host array to be summed. One rank `leads`."""
        return np.zeros(0)

    def commit(self, names: Sequence[str], total: Array) -> None:
        pass


class Replica(ABC):
    """`params` views all its parameters, frozen or not, and a tied one once."""

    params: Mapping[str, Array]
    learner: Learner
    optimizer: Any
    buffers = Buffers()
    smallest_batch = 1
    on_gpu = False
    passes: tuple[Part, Part] = ("compute", "compute")  # before and after a loss is given

    @abstractmethod
    def trained(self) -> Mapping[str, Array]:
        """Those that get gradients, in the order in which they do. It is the same object until
        they change."""

    @abstractmethod
    def named_state(self) -> Mapping[str, Any]:
        """The model under its own names, not copied."""

    def frozen(self) -> frozenset[str]:
        return frozenset()

    def gradient_order(self) -> Sequence[str]:
        """Of all parameters."""
        return list(self.params)

    def layout(self) -> dict[str, str]:
        """What ranks and checkpoints must have in common."""
        forms = {name: f"{each.dtype.name} {each.shape}" for name, each in self.params.items()}
        return {"the optimizer": type(self.optimizer).__name__} | forms

    def environment(self) -> dict[str, object]:
        """What the bits of a gradient depend on."""
        return {"numpy": np.__version__, "instruction set": loops.INSTRUCTION_SET}

    def learning_rate(self) -> float | None:
        """For the next update. Of a torch optimizer, the first group's."""
        if isinstance(self.optimizer, Rule):
            return self.optimizer.lr
        rate = self.optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def begin_step(self) -> None:  # noqa: B027
        pass

    def check(self) -> None:
        """Refuse optimizer settings that would tear an update."""
        if isinstance(self.optimizer, Rule):
            self.optimizer.check()

    def computing(self, seed: int) -> Context:
        """Surrounds the user's code for one micro-batch."""
        return contextlib.nullcontext()

    def evaluating(self) -> Context:
        return contextlib.nullcontext()

    def export_rest(self) -> dict[str, Any]:
        """What a replacement needs besides the learner's state, not copied."""
        return {}

    def load_rest(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)
