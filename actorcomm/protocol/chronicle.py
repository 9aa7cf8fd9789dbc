"""The line that tells of a change of members, once the job has gone on from it."""

from dataclasses import dataclass, field

from actorcomm.errors import count_of, name_ranks
from actorcomm.protocol.messages import LEFT, Resumed

JOINED = "joined"
DRAINED = "drained"
MAX_UNTOLD = 1024


@dataclass
class Chronicle:
    _untold: list[tuple[int, int, str]] = field(default_factory=list)  # view, rank and cause

    def note(self, view: int, rank: int, cause: str) -> None:
        """It holds from that view on."""
        self._untold = [*self._untold[1 - MAX_UNTOLD :], (view, rank, cause)]

    def tell(self, resumed: Resumed) -> str | None:
        ranks_by_cause: dict[str, list[int]] = {}
        for view, rank, cause in self._untold:
            if view <= resumed.view:
                ranks_by_cause.setdefault(cause, []).append(rank)
        # At a job's end all leave in turn, which is news only if the rest take another step.
        if not ranks_by_cause or (list(ranks_by_cause) == [LEFT] and not resumed.has_synced):
            return None
        self._untold = [entry for entry in self._untold if entry[0] > resumed.view]
        what = "; ".join(_sentence(ranks, cause) for cause, ranks in ranks_by_cause.items())
        size = count_of(resumed.size, "rank")
        return f"step {resumed.step}: {what}. Now {size}, {_duration(resumed.seconds)} lost"


def _sentence(ranks: list[int], cause: str) -> str:
    verb, space, rest = cause.partition(" ")
    if len(ranks) > 1:
        verb = {"was": "were", "has": "have"}.get(verb, verb)
    return f"{name_ranks(sorted(ranks))} {verb}{space}{rest}"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
