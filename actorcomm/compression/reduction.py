"""An all-reduce through a codec, as the user and the trainers call it."""

from collections.abc import Callable, Sequence
from typing import Any

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, is_float, name_of, native
from actorcomm.arrays.launch import working_on
from actorcomm.comm import bundles, exchanges
from actorcomm.comm.exchanges import describe, fit_text, naming
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Needs, Party, Pending, Procedure, Steps
from actorcomm.comm.survey import survey
from actorcomm.compression.attempt import Tensor
from actorcomm.compression.codec import Codec
from actorcomm.compression.keys import Keys, check_key
from actorcomm.compression.parse import as_codec
from actorcomm.compression.pipeline import Ask, Pipeline, has_links
from actorcomm.compression.stats import Ledger
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.schedules.flows import FLOWS


class CompressedReducer:
    """`ask` sends a message to the compressor. The communicator's worker waits for the answer."""

    def __init__(self, ask: Ask, keys: Keys, ledger: Ledger) -> None:
        self._ask, self._keys, self._ledger = ask, keys, ledger

    def all_reduce(
        self, x: Any, op: str, out: Any, algorithm: str, codec: object, key: object, weight: object
    ) -> Pending:
        chosen, name = as_codec(codec), check_key(key)
        require_choice("with a codec, op", op, ("sum", "mean"))
        require_choice("with a codec, algorithm", algorithm, ("auto", *FLOWS))
        bundle = bundles.Bundle(x, op, out)
        for leaf in bundle.leaves:
            if not is_float(dtype := native(leaf.array.dtype)) or dtype.itemsize > 8:
                raise InvalidArgument(
                    "a codec needs float16, bfloat16, float32 or float64 values; "
                    f"got {name_of(dtype)}"
                )
        checked = bundles.check_weight(weight, op)
        tensors = [Tensor(leaf.array, self._keys.slot_for(name, leaf)) for leaf in bundle.leaves]
        how = op if checked is None else "weighted mean"
        keyed = "" if name is None else f", key={name!r}"
        what = f"{bundle.description}, {how}, codec={chosen}{keyed}{naming(algorithm)}"
        signature = fit_text(f"all_reduce({what})")
        pipeline = Pipeline(self._ask, self._ledger, chosen, tensors, signature, algorithm)

        def procedure(party: Party) -> Steps:
            scale, divisor = 1.0, len(party.ranks) if op == "mean" else 1
            if checked is not None:
                scale = divisor * (yield from bundles.share_of(checked, signature, party))
            totals = yield from pipeline.run(scale, divisor, party)
            for leaf in bundle.leaves if name is not None else ():
                self._keys.commit(name, leaf, is_averaged=op == "mean")
            with working_on(totals):
                return bundle.deliver(totals)

        pending = _pending(pipeline, procedure, ())
        if name is not None:
            self._keys.lend_to(pending.operation)
        return pending

    def sum_into(
        self,
        codec: Codec,
        tensors: Sequence[Tensor],
        targets: Sequence[Array],
        scale: Callable[[], float],
    ) -> Pending:
        """A step's gradients, which need all members. `scale` may rest on an earlier operation."""
        shapes = ", ".join(describe(array.dtype, array.shape) for array, _ in tensors)
        signature = fit_text(f"all_reduce({shapes}, sum, codec={codec})")
        pipeline = Pipeline(self._ask, self._ledger, codec, tensors, signature, "auto")

        def procedure(party: Party) -> Steps:
            totals: list[Array] = yield from pipeline.run(scale(), 1, party)
            with working_on(totals):
                for target, total in zip(targets, totals, strict=True):
                    sides.copy(target, total.reshape(target.shape))

        return _pending(pipeline, procedure, None)


def _pending(pipeline: Pipeline, procedure: Procedure, needs: Needs) -> Pending:
    def after_survey(party: Party) -> Steps:
        if has_links(party) and not party.planner.network.measured:
            yield exchanges.fixed(party, pipeline.signature, exchanges.nothing_but(None))
            yield from survey(party, to_its_end=True)
            pending.bytes_sent = 0
        return (yield from procedure(party))

    chosen = after_survey if pipeline.codec._needs_links else procedure
    pending = Pending(Operation(pipeline.signature), chosen, needs)
    return pending
