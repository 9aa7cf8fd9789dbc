"""How a script that runs from the top, in a replacement or after a resume, finds its place."""

import copy
from collections import Counter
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
    """The script passes through the calls of `steps` that had ended, and the evaluations between
    those give the results that they gave then, so that it takes the same turns.

    Its code between the calls has had its effect on the state already. So that state is `held`
    back until the script has caught up.
    """

    def __init__(self) -> None:
        self.held: dict[str, Any] | None = None
        self.is_alone = False  # in being behind, where after a resume all ranks are
        self.calls = 0  # that this process has passed through or finished
        self._ends: list[tuple[float, ...]] = []  # of the job's finished calls
        self._results: dict[int, list[Any]] = {}  # by the number of calls before them
        self._kept_bytes = 0
        self._recalled = Counter[int]()

    @property
    def is_behind(self) -> bool:
        return self.held is not None

    def is_past(self, end: End | None, cursor: Cursor) -> bool:
        """Whether the job has left this call behind, or without one, the place before all."""
        if end is None:
            return bool(cursor.step or self._ends)
        return self._ends[self.calls : self.calls + 1] == [end]

    def finish(self, end: End) -> None:
        if not self.is_behind:
            self._ends.append(tuple(end))
        self.calls += 1

    def arrive(self) -> None:
        self.held, self.is_alone, self.calls = None, False, len(self._ends)

    def keep(self, result: Any) -> None:
        writer = values.Writer()
        self._kept_bytes += len(writer.outline(result, "the result")) + writer.nbytes
        if self._kept_bytes <= MAX_KEPT_BYTES:
            self._results.setdefault(self.calls, []).append(copy.deepcopy(result))

    @property
    def repeats(self) -> bool:
        """Whether what the script does now has been done. After a resume, one that has not come
        to a call of `steps` may be there only to evaluate or export."""
        return self.is_behind and (self.is_alone or self.calls > 0)

    def recall(self) -> Any:
        """None if the next result was not kept."""
        kept, number = self._results.get(self.calls, []), self._recalled[self.calls]
        self._recalled[self.calls] += 1
        return copy.deepcopy(kept[number]) if number < len(kept) else None

    def export(self) -> dict[str, Any]:
        return {"ends": self._ends, "results": self._results, "kept_bytes": self._kept_bytes}

    def load(self, state: Mapping[str, Any]) -> None:
        self._ends, self._kept_bytes = list(state["ends"]), state["kept_bytes"]
        self._results = copy.deepcopy(state["results"])
