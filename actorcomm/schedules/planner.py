"""Picks the algorithm for each exchange that runs over links.

The cost model names the algorithms that could be best, and they take turns on real calls until one
has proved fastest. Every member has a planner, and feeds it the same figures in the same order:
only those that all have seen in a committed exchange. So all pick alike without asking each other.
"""

from collections.abc import Mapping, Sequence

import msgspec

from actorcomm.arrays.dtypes import is_narrow_float
from actorcomm.schedules import costs
from actorcomm.schedules.algorithms import Choice, reduces_once
from actorcomm.schedules.contest import Candidate, Contest
from actorcomm.schedules.network import LARGEST_PIECE_BYTES, Link, LinkHistory, Pair
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.topology import torus_sides

MAX_ENTERED = 4096
MAX_LINEAR_MEMBERS = 16  # Past this, a link to every member costs too much to set up.

# An algorithm is tried if it is predicted to be within this factor, or this time, of the best.
TRIAL_FACTOR, TRIAL_MARGIN_S = 2.0, 1e-3

# All of these count only the time spent in exchanges.
FIRST_SURVEY_AFTER_S = 0.02
SURVEY_INTERVAL_S = 60.0
SURVEY_SHARE = 0.1  # the most that surveys may take, however often things slow down
IDLE_SURVEY_SHARE = 0.01  # after one that found nothing new
SLOWDOWN_CALLS = 3


class Survey(msgspec.Struct):
    """One that is under way. `own` has this member's partners, with their latency and rate."""

    rounds: int = 0
    spent_s: float = 0.0
    own: list[tuple[int, float, float]] = msgspec.field(default_factory=list)


class Planner:
    """For one group in one view. `nodes` holds each member's node."""

    def __init__(self, nodes: Sequence[int], history: LinkHistory) -> None:
        self._history, self.network = history, history.network(nodes)
        self._contests: dict[tuple[object, ...], Contest] = {}
        self._entered: dict[Pattern, Contest] = {}  # only to find them faster
        self._busy_s = self._next_survey_s = 0.0  # both since the last survey
        self._slow_calls = 0
        self.survey, self.survey_due = Survey(), False

    def choose(self, pattern: Pattern) -> Choice:
        if contest := self._entered.get(pattern) or self._enter(pattern):
            return contest.next.choice
        if pattern.kind is Kind.ALL_TO_ALL and pattern.algorithm == "linear":
            # Only a survey asks for this. In pieces, it would take their latencies for bandwidth.
            return Choice("linear", self.network.layout, LARGEST_PIECE_BYTES)
        return self._choice("linear" if pattern.algorithm == "auto" else pattern.algorithm)

    def predict(self, pattern: Pattern) -> tuple[str, float]:
        """The algorithm that is fastest as far as is known, and its seconds."""
        if contest := self._enter(pattern):
            best = contest.leader
        else:
            best = self._candidate(pattern, self.choose(pattern).algorithm)
        return best.choice.algorithm, best.factor * best.predicted(pattern.nbytes) + self.exchange_s

    @property
    def exchange_s(self) -> float:
        """What any exchange takes: a greeting, and a closing."""
        return 2 * costs.meeting_s(self.network)

    def observe(self, pattern: Pattern, seconds: float) -> None:
        """Take the slowest member's time for an exchange that ran as `choose` said."""
        if not (contest := self._entered.get(pattern) or self._enter(pattern)):
            return
        is_slow = contest.record(pattern.nbytes, seconds)
        # A slowdown stays noted until a survey, though a rival that avoids the link may take over.
        if self._slow_calls < SLOWDOWN_CALLS:
            self._slow_calls = self._slow_calls + 1 if is_slow else 0
        self._busy_s += seconds
        if self.survey.rounds:
            self.survey_due = True
        elif not self.network.measured:
            self.survey_due = self._busy_s >= FIRST_SURVEY_AFTER_S
        elif self._busy_s >= self._next_survey_s:
            self.survey_due = self._slow_calls >= SLOWDOWN_CALLS or self._busy_s > SURVEY_INTERVAL_S

    def learn(self, measured: Mapping[Pair, Link]) -> None:
        """Take the result of the survey. If the links have changed, all contests start again."""
        survey_s, self.survey = self.survey.spent_s, Survey()
        self._history.add(measured)
        network = self._history.network(self.network.nodes)
        is_news = not network.is_like(self.network)
        self._next_survey_s = survey_s / (SURVEY_SHARE if is_news else IDLE_SURVEY_SHARE)
        if is_news:
            self.network = network
            self._contests.clear()
            self._entered.clear()
        self._busy_s, self._slow_calls, self.survey_due = 0, 0, False

    def recall(self, history: LinkHistory) -> None:
        """Take an earlier run's figures, as if from a survey that cost nothing."""
        self._history.extend(history.samples())
        self.learn({})

    def _enter(self, pattern: Pattern) -> Contest | None:
        """None if there is nothing to choose."""
        has_rivals = pattern.kind is not Kind.ALL_TO_ALL and len(self.network.nodes) > 1
        if not (pattern.algorithm == "auto" and has_rivals and pattern.nbytes):
            return None
        if len(self._entered) >= MAX_ENTERED:
            self._entered.clear()
        contest = self._entered[pattern] = self._contest(pattern)
        return contest

    def _contest(self, pattern: Pattern) -> Contest:
        """It depends on nothing but its key, since a member may ask about a move never made."""
        bits = pattern.nbytes.bit_length()
        key = (pattern.kind, pattern.root, _rounds_sums(pattern), bits)
        if (contest := self._contests.get(key)) is None:
            nbytes = 3 << bits >> 2
            candidates = [self._candidate(pattern, name) for name in self._rivals(pattern.kind)]
            candidates.sort(key=lambda each: each.predicted(nbytes))
            best = candidates[0].predicted(nbytes)
            limit = max(best * TRIAL_FACTOR, best + TRIAL_MARGIN_S)
            kept = [each for each in candidates if each.predicted(nbytes) <= limit]
            contest = self._contests[key] = Contest(kept, bool(self.network.measured))
        return contest

    def _rivals(self, kind: Kind) -> list[str]:
        """Without those that are just a ring at this size."""
        size, hosts = len(self.network.nodes), len(self.network.layout.hosts)
        reduces_all = kind is Kind.ALL_REDUCE
        differs = {
            "ring": True,
            "tree": reduces_all or size > 2,
            "linear": 2 < size <= MAX_LINEAR_MEMBERS,
            "butterfly": reduces_all,
            "hierarchical": reduces_all and (hosts < size > 2),
            "torus": reduces_all and len(torus_sides(size, 2)) > 1,
        }
        return [name for name, is_rival in differs.items() if is_rival]

    def _candidate(self, pattern: Pattern, algorithm: str) -> Candidate:
        latency_s, *rates = costs.cost(pattern.kind, algorithm, pattern.root, self.network)
        width = 2 if must_widen(pattern, algorithm, len(self.network.nodes)) else 1
        cost = costs.Cost(latency_s, *(width * rate for rate in rates))
        return Candidate(self._choice(algorithm), cost)

    def _choice(self, algorithm: str) -> Choice:
        return Choice(algorithm, self.network.layout, self.network.piece_bytes)


def must_widen(pattern: Pattern, algorithm: str, size: int) -> bool:
    """Whether partial sums of a 16-bit float travel, which they do as float32."""
    return _rounds_sums(pattern) and not reduces_once(algorithm, size)


def _rounds_sums(pattern: Pattern) -> bool:
    return pattern.op not in ("min", "max") and is_narrow_float(pattern.dtype)
