"""The method: rivals take short turns, so that a machine's changing speed hits all alike."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from actorcomm.cli.bench.collectives import COLLECTIVES
from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.sizes import format_size
from actorcomm.errors import ActorcommError
from actorcomm.schedules.contest import FIRST_HEATS

TURN_S = 0.1
FEWEST_CALLS = 3
SETTLING_CALLS = 40
SLOW_CALL_S = 0.2


class Case(NamedTuple):
    collective: str
    nbytes: int
    in_place: bool


class Rival(NamedTuple):
    crew: Crew
    algorithm: str | None = None  # named only where our algorithms are compared


class Timing(NamedTuple):
    seconds: float
    ran: Counter[str]  # calls, by algorithm


def compare(rivals: Sequence[Rival], case: Case, rounds: int) -> list[Timing]:
    """Each rival's median turn. The first rival is our `auto`."""
    times = [_warm_up(rival, case, settles=rival is rivals[0]) for rival in rivals]
    turns: list[list[Timing]] = [[] for _ in rivals]
    for number in range(rounds):
        for offset in range(len(rivals)):
            place = (number + offset) % len(rivals)
            turns[place].append(_turn(rivals[place], case, times[place]))
    return [
        Timing(
            statistics.median(turn.seconds for turn in own),
            sum((turn.ran for turn in own), Counter()),
        )
        for own in turns
    ]


def _turn(rival: Rival, case: Case, times: int) -> Timing:
    answers = rival.crew.ask_all(case=case, algorithm=rival.algorithm, times=times)
    if not all(answer["correct"] for answer in answers):
        who = " with ".join(filter(None, [rival.crew.name, rival.algorithm]))
        raise ActorcommError(f"{who} gave a wrong {case.collective} at {format_size(case.nbytes)}")
    return Timing(max(answer["seconds"] for answer in answers), Counter(answers[0]["ran"]))


def _warm_up(rival: Rival, case: Case, settles: bool) -> int:
    """How many calls make a turn, found by trying."""
    times = 1
    for _ in range(3):
        seconds = _turn(rival, case, times).seconds
        tried, times = times, min(100 * times, _calls_per_turn(seconds))
        if times == tried:
            break
    algorithms = COLLECTIVES[case.collective].algorithms
    if not (settles and algorithms):
        return times
    # The calls so far have brought on the survey of the links, after which `auto` starts over.
    trials = FIRST_HEATS * len(algorithms) if seconds > SLOW_CALL_S else SETTLING_CALLS
    return _calls_per_turn(_turn(rival, case, max(times, trials)).seconds)


def _calls_per_turn(seconds: float) -> int:
    return max(FEWEST_CALLS, int(TURN_S / seconds))
