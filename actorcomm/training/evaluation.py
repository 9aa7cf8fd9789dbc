"""Adds up what a function makes of each batch of a data set, each once, whatever dies."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import by_name
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Dealer
from actorcomm.training.recovery import gather_named
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits
from actorcomm.training.sink import Sink
from actorcomm.training.sources import Cursor, MicroBatch, Source

Cover = Callable[["Evaluation", Dealer, range], Waits[dict[int, Any]]]  # has all ranks compute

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
        self._cursor = Cursor()
        self._done: set[range] = set()
        self._sums: dict[int, Any] = {}  # by the position from which each counts

    def run(self, cover: Cover | None) -> Waits[Any]:
        """Without a `cover`, this rank computes all of it."""
        cursor, totals = Cursor(), list[Any]()
        while not cursor.epoch and (span := self._source.span(cursor)) is not None:
            self.forget()
            self._cursor = cursor
            if cover is None:
                self.compute(self._dealer.deal(span.positions, [0])[0])
            sums = (
                self._sums
                if cover is None
                else (yield from cover(self, self._dealer, span.positions))
            )
            totals = [functools.reduce(_add, [*totals, *(sums[start] for start in sorted(sums))])]
            cursor = cursor.after(span)
        if not totals:
            raise InvalidArgument("there is nothing to evaluate: the data set is empty")
        return totals[0]

    def forget(self) -> None:
        self._done, self._sums = set(), {}

    def compute(self, pieces: Sequence[range], sink: Sink | None = None) -> None:
        """Those that it has not yet. A rank with no sample of one computes one, in vain."""
        fresh = [piece for piece in pieces if piece not in self._done]
        owns = [piece if sink is None else sink.narrow(piece) for piece in fresh]
        parts = [own or piece[:1] for piece, own in zip(fresh, owns, strict=True)]
        self._source.expect(self._cursor, lambda _: parts)
        for piece, own, part in zip(fresh, owns, parts, strict=True):
            batch = self._source.load(micro := MicroBatch(0, part))
            seed = self._source.sampling.seed_for("evaluate", micro)
            try:
                with self._replica.computing(seed), sink.computing() if sink else nullcontext():
                    result = _widen(self._measure(batch), "the result")
            except Exception:
                if sink is None or not sink.is_void:  # or else it has computed with filler
                    raise
            if sink is not None and sink.is_void:
                return
            self._done.add(piece)
            if own:
                start = own.start if self._keeps_order else next(iter(self._sums), own.start)
                earlier = self._sums.get(start)
                self._sums[start] = result if earlier is None else _add(earlier, result)

    def gather(self, samples: int) -> Waits[dict[int, Any]]:
        what = f"{samples} samples in batches of {self._dealer.micro_batch}"
        call = f"evaluate({what}; {self._source.description})"
        parts = yield from gather_named(self._comm._channel, self._sums, call)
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
