"""The libraries take turns at each case, as they do for collectives."""

import contextlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from actorcomm.cli.bench import turns
from actorcomm.cli.bench.actors.work import CASTS_PER_CALL, IN_FLIGHT
from actorcomm.cli.bench.crew import Crew
from actorcomm.errors import ActorcommError, InvalidArgument, install_command, require_choice

OURS, BARE = "actorcomm", "bare mailbox"
PEERS = ("pykka", "xoscar")
_MODULES = {OURS: "ours", BARE: "bare", "pykka": "with_pykka", "xoscar": "with_xoscar"}
_WITH_REMOTE_ACTORS = (OURS, "xoscar")


class Case(NamedTuple):
    place: str
    way: str
    fewest: int  # messages in a turn
    rival: str
    target: float  # our speed over that rival's


CASES = {
    "local calls": Case("local", "calls", 100, BARE, 0.5),
    "local casts": Case("local", "casts", CASTS_PER_CALL, BARE, 0.5),
    "remote calls": Case("remote", "calls", 100, "xoscar", 1.5),
    "remote calls, pipelined": Case("remote", "pipelined", 5 * IN_FLIGHT, "xoscar", 8.0),
}


@dataclass(frozen=True)
class Rate:
    case: str
    library: str
    per_second: float
    our_speedup: float | None  # for a peer: our rate over its own
    target: float | None  # for `our_speedup`


def choose_peers(named: str | None) -> list[str]:
    wanted = PEERS if named is None else [name.strip() for name in named.split(",")]
    for peer in wanted:
        require_choice("each peer", peer, [*PEERS, "none"])
        if peer != "none" and not find_spec(peer):
            missing = f"{peer} is not installed; {install_command('bench')} adds it"
            if named is not None:
                raise InvalidArgument(missing)
            print(missing, file=sys.stderr)
    return [peer for peer in PEERS if peer in wanted and find_spec(peer)]


@contextlib.contextmanager
def start(libraries: Sequence[str]) -> Iterator[list[Crew]]:
    program = [sys.executable, "-m", f"{__package__}.rival"]
    with contextlib.ExitStack() as stack:
        crews = [stack.enter_context(Crew(n, [[*program, _MODULES[n]]])) for n in libraries]
        for crew in crews:
            crew.accept()
        yield crews


def ask(crew: Crew, **order: Any) -> dict[str, Any]:
    (answer,) = crew.ask_all(**order)
    if not answer.pop("correct"):
        raise ActorcommError(f"{crew.name} gave a wrong answer at {order}")
    return answer


def compare(crews: Sequence[Crew], name: str, rounds: int, by_cpu_time: bool) -> list[Rate]:
    """Each library's median turn. The first is ours."""
    case = CASES[name]
    crews = [crew for crew in crews if case.place == "local" or crew.name in _WITH_REMOTE_ACTORS]
    clock = "cpu" if by_cpu_time and case.place == "local" else "wall"

    def rate_of_turn(crew: Crew, last_rate: float) -> float:
        times = max(case.fewest, int(last_rate * turns.TURN_S))
        return times / float(ask(crew, task=case.place, way=case.way, times=times)[clock])

    warm = [rate_of_turn(crew, rate_of_turn(crew, 0)) for crew in crews]
    taken: list[list[float]] = [[] for _ in crews]
    for number in range(rounds):
        for offset in range(len(crews)):
            place = (number + offset) % len(crews)
            taken[place].append(rate_of_turn(crews[place], warm[place]))
    ours, *others = map(statistics.median, taken)
    return [Rate(name, OURS, ours, None, None)] + [
        Rate(name, crew.name, rate, ours / rate, case.target if crew.name == case.rival else None)
        for crew, rate in zip(crews[1:], others, strict=True)
    ]
