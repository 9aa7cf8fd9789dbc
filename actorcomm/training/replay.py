"""How a replacement, which runs the script from the top, finds the place where the others are."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from actorcomm.arrays import values
from actorcomm.training.sources import Cursor

MAX_KEPT_BYTES = 64 << 20


class End(NamedTuple):
    """Where a call of `steps` ends. A limit that was not given is infinite."""

    epoch: float
    step: float

    def is_reached(self, cursor: Cursor) -> bool:
        return cursor.epoch >= self.epoch or cursor.step >= self.step


class Replay:
    """It passes through the calls of `steps` that have ended. The evaluations between those give
    it the results that the others got, so that it takes the same turns.
    """

    def __init__(self) -> None:
        self._peers_end: End | None = None  # of the call that the others are in
        self._results: list[Any] = []  # of the evaluations between calls
        self._kept_bytes = 0
        self._replayed = 0

    @property
    def is_behind(self) -> bool:
        return self._peers_end is not None

    def arrive(self, end: End, cursor: Cursor) -> None:
        """At the top of a step, or at the end of a call of `steps`."""
        if end == self._peers_end or not end.is_reached(cursor):
            self._peers_end = None

    def keep(self, result: Any) -> None:
        writer = values.Writer()
        self._kept_bytes += len(writer.outline(result, "the result")) + writer.nbytes
        if self._kept_bytes <= MAX_KEPT_BYTES:
            self._results.append(copy.deepcopy(result))

    def recall(self) -> Any:
        """While it is behind. None if the next result was not kept."""
        self._replayed += 1
        is_kept = self._replayed <= len(self._results)
        return copy.deepcopy(self._results[self._replayed - 1]) if is_kept else None

    def export(self, end: End | None) -> dict[str, Any]:
        return {"end": end, "results": self._results, "kept_bytes": self._kept_bytes}

    def load(self, state: Mapping[str, Any], is_late: bool) -> None:
        self._peers_end = End(*state["end"]) if is_late and state["end"] else None
        self._results, self._kept_bytes = copy.deepcopy(state["results"]), state["kept_bytes"]
