"""An all-reduce through a codec: encode, gather everybody's encoding, decode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import Array, is_float, name_of, native
from actorcomm.arrays.launch import working_on
from actorcomm.comm import bundles, offers
from actorcomm.comm.exchanges import describe, fit_text, naming
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Steps, Task
from actorcomm.compression.actor import Decode, Encode, Tensor
from actorcomm.compression.keys import Keys
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.schedules.flows import FLOWS


class CompressedReducer:
    """`ask` sends a message to the compressor. The communicator's worker waits for the answer."""

    def __init__(self, ask: Callable[[object], Operation[Any]], keys: Keys) -> None:
        self._ask, self._keys = ask, keys

    def all_reduce(
        self, x: Any, op: str, out: Any, algorithm: str, codec: object, key: object, weight: object
    ) -> Pending:
        chosen = as_codec(codec)
        require_choice("with a codec, op", op, ("sum", "mean"))
        require_choice("with a codec, algorithm", algorithm, ("auto", *FLOWS))
        for leaf in bundles.Bundle(x, "sum").leaves:
            if not is_float(dtype := native(leaf.array.dtype)) or dtype.itemsize > 8:
                raise InvalidArgument(
                    "a codec needs float16, bfloat16, float32 or float64 values; "
                    f"got {name_of(dtype)}"
                )
        bundle, checked = bundles.Bundle(x, op, out), bundles.check_weight(weight, op)
        tensors = [
            Tensor(leaf.array, None if key is None else self._keys.feedback_for(key, leaf))
            for leaf in bundle.leaves
        ]
        how = op if checked is None else "weighted mean"
        what = f"{bundle.description}, {how}, codec={chosen}{naming(algorithm)}"
        signature = fit_text(f"all_reduce({what})")

        def procedure(party: Party) -> Steps:
            scale, divisor = 1.0, len(party.ranks) if op == "mean" else 1
            if checked is not None:
                scale, divisor = (yield from bundles.share_of(checked, signature, party)), 1
            encoding = Encode(chosen, tensors, scale)
            totals = yield from self._reduce(signature, encoding, divisor, algorithm, party)
            for leaf in bundle.leaves if key is not None else ():
                self._keys.commit(key, leaf, is_averaged=how == "mean")
            with np.errstate(over="ignore"), working_on(totals):
                pairs = zip(totals, bundle.leaves, strict=True)
                return bundle.deliver([sides.convert(total, leaf.dtype) for total, leaf in pairs])

        pending = Pending(Operation(signature), procedure)
        if key is not None:
            self._keys.lend_to(pending.operation)
        return pending

    def sum_into(self, targets: Sequence[Array], encoding: Encode) -> Pending:
        """A step's gradients: they need all members, and all their residuals commit together."""
        shapes = ", ".join(describe(array.dtype, array.shape) for array, _ in encoding.tensors)
        signature = fit_text(f"all_reduce({shapes}, sum, codec={encoding.codec})")

        def procedure(party: Party) -> Steps:
            totals = yield from self._reduce(signature, encoding, 1, "auto", party)
            with working_on(totals):
                for target, total in zip(targets, totals, strict=True):
                    sides.copy(target, total.reshape(target.shape))

        return Pending(Operation(signature), procedure, None)

    def _reduce(
        self, signature: str, encoding: Encode, divisor: int, algorithm: str, party: Party
    ) -> Steps:
        encoded, residuals = self._ask(encoding).wait()
        packed = values.pack(encoded, "the encoding")
        task = Task(signature, partial(offers.publish, signature, packed, algorithm=algorithm))
        contributions = yield from task.procedure(party)
        keys = [key for _, key in encoding.tensors]
        return self._ask(Decode(encoding.codec, keys, residuals, contributions, divisor)).wait()
