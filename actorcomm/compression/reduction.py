"""An all-reduce through a codec: encode, gather everybody's encoding, decode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from actorcomm.arrays import values
from actorcomm.arrays.dtypes import Array, is_float, name_of, native
from actorcomm.arrays.layout import as_array, check_out
from actorcomm.comm.collectives import as_scalar_like, copy_into, describe
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Pending, Steps
from actorcomm.compression.actor import Decode, Encode, Feedback, Tensor
from actorcomm.compression.codec import Codec
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.protocol.messages import View
from actorcomm.transports.base import Publish, fit_text


class CompressedReducer:
    """`ask` sends a message to the compressor. The communicator's worker waits for the answer."""

    def __init__(self, engine: Engine, ask: Callable[[object], Operation[Any]]) -> None:
        self._engine, self._ask = engine, ask
        self._feedback: dict[str | int, Feedback] = {}

    def all_reduce(self, x: Any, op: str, out: Any, codec: object, key: object) -> Operation[Any]:
        source, chosen = as_array(x, "x"), as_codec(codec)
        require_choice("with a codec, op", op, ("sum", "mean"))
        dtype = native(source.dtype)
        if not is_float(dtype) or dtype.itemsize > 8:
            raise InvalidArgument(
                f"a codec needs float16, bfloat16, float32 or float64 values; got {name_of(dtype)}"
            )
        if out is not None:
            check_out(out, source.shape, dtype)
        feedback = self._feedback_for(key, describe(dtype, source.shape))
        target = self._engine.pool.empty(source.shape, dtype) if out is None else out
        is_scalar = out is None and not isinstance(x, np.ndarray)
        finish = partial(as_scalar_like, x, target) if is_scalar else lambda: target
        return self.reduce(chosen, op, [Tensor(source, feedback)], [target], finish)

    def reduce(
        self,
        codec: Codec,
        op: str,
        tensors: Sequence[Tensor],
        targets: Sequence[Array],
        finish: Callable[[], object],
        scale: float = 1.0,
        strict: bool = False,
    ) -> Operation[Any]:
        """Reduce several tensors in one exchange, so that all their residuals commit together."""
        shapes = ", ".join(describe(array.dtype, array.shape) for array, _ in tensors)
        signature = fit_text(f"all_reduce({shapes}, {op}, codec={codec})")

        def procedure(view: View) -> Steps:
            encoded, residuals = self._ask(Encode(codec, tensors, scale)).wait()
            outcome = yield Publish(signature, values.pack(encoded, "the encoding"))
            contributions = [values.unpack(payload) for payload in outcome.payloads]
            keys, divisor = [key for _, key in tensors], len(view.members) if op == "mean" else 1
            totals = self._ask(Decode(codec, keys, residuals, contributions, divisor)).wait()
            with np.errstate(over="ignore"):
                for target, total in zip(targets, totals, strict=True):
                    copy_into(target, total.reshape(target.shape))
            return finish()

        return self._engine.submit(Pending(Operation(signature), procedure, None if strict else ()))

    def _feedback_for(self, key: object, description: str) -> Feedback | None:
        if key is None:
            return None
        if not isinstance(key, str | int):
            raise InvalidArgument(f"key must be a string or an int; got {key!r}")
        feedback = self._feedback.setdefault(key, Feedback(description))
        if feedback.description != description:
            raise InvalidArgument(
                f"key {key!r} holds the error feedback of a {feedback.description} tensor, and "
                f"this one is {description}; give each tensor a key of its own"
            )
        return feedback
