"""Adds up what a function makes of each batch of a data set, each once, whatever dies."""

import functools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import by_name
from actorcomm.arrays.layout import as_array
from actorcomm.comm import offers
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Pending
from actorcomm.errors import InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Dealer, Shares
from actorcomm.training.recovery import cover
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sources import Cursor, MicroBatch, Source

_WIDE = {"b": "int64", "i": "int64", "u": "int64", "c": "complex128"}


class Evaluation:
    """Where it `keeps_order`, results are added in the order of the data, and not by rank."""

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        source: Source,
        dealer: Dealer,
        measure: Callable[[Any], Any],
        keeps_order: bool,
    ) -> None:
        self._comm, self._replica, self._source, self._dealer = comm, replica, source, dealer
        self._measure, self._keeps_order = measure, keeps_order
        self._done: set[range] = set()
        self._sums: dict[int, Any] = {}  # by the position from which each counts

    def run(self, alone: bool) -> Waits[Any]:
        cursor, totals = Cursor(), list[Any]()
        while not cursor.epoch and (span := self._source.span(cursor)) is not None:
            self._done, self._sums = set(), {}
            if alone:
                self._compute(self._dealer.deal(span.positions, [self._comm.rank]))
                sums = self._sums
            else:
                self._source.expect(cursor, partial(self._own, self._comm.members))
                attempt = partial(self._attempt, len(span.positions))
                sums = yield from cover(self._comm, self._dealer, span.positions, attempt)
            totals = [functools.reduce(_add, [*totals, *(sums[start] for start in sorted(sums))])]
            cursor = cursor.after(span)
        if not totals:
            raise InvalidArgument("there is nothing to evaluate: the data set is empty")
        return totals[0]

    def _own(self, members: tuple[int, ...], batch: range) -> list[range]:
        return list(self._dealer.deal(batch, members)[self._comm.rank])

    def _compute(self, shares: Shares) -> None:
        for piece in shares[self._comm.rank]:
            if piece not in self._done:
                batch = self._source.load(micro := MicroBatch(0, piece))
                with self._replica.computing(self._source.sampling.seed_for("evaluate", micro)):
                    result = _widen(self._measure(batch), "the result")
                start = piece.start if self._keeps_order else next(iter(self._sums), piece.start)
                earlier = self._sums.get(start)
                self._sums[start] = result if earlier is None else _add(earlier, result)
                self._done.add(piece)

    def _attempt(self, samples: int, shares: Shares) -> Waits[dict[int, Any] | None]:
        self._compute(shares)
        what = f"{samples} samples in batches of {self._dealer.micro_batch}"
        signature = fit_text(f"evaluate({what}; {self._source.description})")
        pending = Pending(Operation(signature), partial(offers.tell, signature, self._sums), None)
        parts = yield from outcome(self._comm._channel.submit(pending))
        if pending.operation.contributors != tuple(shares):
            return None
        return {start: total for part in parts for start, total in part.items()}


def _widen(result: Any, what: str) -> Any:
    """In 64 bits on the host, so that no count wraps and no sum stalls. A 0-d one is a number."""
    if isinstance(result, Mapping):
        return {key: _widen(each, f"{what}[{key!r}]") for key, each in result.items()}
    if isinstance(result, list | tuple):
        items = [_widen(each, f"{what}[{at}]") for at, each in enumerate(result)]
        return items if isinstance(result, list) else tuple(items)
    array = sides.convert(as_array(result, f"{what} of the function to evaluate"), gpu=False)
    wide = np.array(array, by_name(_WIDE.get(array.dtype.kind, "float64")))
    if not wide.ndim:
        return wide.item()
    return foreign.as_tensor(wide) if foreign.is_tensor(result) else wide


def _add(first: Any, second: Any) -> Any:
    """A key that only one has counts as 0 in the other."""
    if isinstance(first, dict) and isinstance(second, dict):
        both = {key: _add(first[key], second[key]) for key in first if key in second}
        return first | second | both
    if _form(first) != _form(second):
        raise InvalidArgument(
            f"the function to evaluate gave {_form(first)} for one batch and {_form(second)} for "
            "another. They are added up, so return sums over the batch's samples."
        )
    if isinstance(first, list | tuple):
        return type(first)(map(_add, first, second))
    return first + second


def _form(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"the shape {tuple(getattr(value, 'shape', ()))}"
