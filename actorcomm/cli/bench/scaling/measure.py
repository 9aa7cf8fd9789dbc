"""Jobs of several sizes train in turns. A rank has the same work in each of them."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actorcomm.cli.bench.crew import TIMEOUT_S, Crew
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.train.contest import ROUNDING
from actorcomm.errors import ActorcommError

SLEEP = "sleep"
WORKLOADS = (SLEEP, "mlp", "gpt")
CHECKED_STEPS = 2  # They are also the warm-up.
PATIENCE_PER_STEP_S = 15.0  # more than the longest --sleep

Answers = Sequence[Mapping[str, Any]]  # one from each rank


@dataclass(frozen=True)
class Row:
    workload: str
    ranks: int
    nodes: int
    placement: str
    global_batch: int
    step_seconds: float
    samples_per_second: float
    efficiency: float  # the throughput, over `ranks` times that of one rank
    efficiency_by_round: list[float]
    communication_share: float  # of a step, in which a rank is blocked; the mean of all ranks
    weight_error: float  # from one process's


def measure(
    workload: str, placements: Sequence[Placement], sleep_s: float, rounds: int, steps: int
) -> list[Row]:
    """The first placement is of one rank."""
    with contextlib.ExitStack() as stack:
        crews, errors = [], []
        for placement in placements:
            script = ["-m", f"{__package__}.rank", workload, str(sleep_s), placement.transport]
            commands = stack.enter_context(placement.commands(script))
            crews.append(crew := stack.enter_context(Crew(f"{workload} ({placement})", commands)))
            for _ in range(placement.ranks):
                crew.accept(TIMEOUT_S + steps * PATIENCE_PER_STEP_S)
            errors.append(check_weights(crew.name, crew.ask_all(check=CHECKED_STEPS)))
        turns: list[list[Answers]] = [[] for _ in crews]
        for number in range(rounds):
            for offset in range(len(crews)):
                place = (number + offset) % len(crews)
                turns[place].append(crews[place].ask_all(steps=steps))
                check_agreement(crews[place].name, turns[place][-1])
    return [
        row_of(workload, placement, own, turns[0], error)
        for placement, own, error in zip(placements, turns, errors, strict=True)
    ]


def row_of(
    workload: str,
    placement: Placement,
    turns: Sequence[Answers],
    alone: Sequence[Answers],
    error: float,
) -> Row:
    rates, ideals = [*map(_rate, turns)], [placement.ranks * _rate(turn) for turn in alone]
    rate, batch = statistics.median(rates), turns[0][0]["global_batch"]
    return Row(
        workload,
        placement.ranks,
        len(placement.sites),
        str(placement),
        global_batch=batch,
        step_seconds=batch / rate,
        samples_per_second=rate,
        efficiency=rate / statistics.median(ideals),
        efficiency_by_round=[own / ideal for own, ideal in zip(rates, ideals, strict=True)],
        communication_share=statistics.median(turn[0]["communication_share"] for turn in turns),
        weight_error=error,
    )


def check_agreement(job: str, answers: Answers) -> None:
    if len({answer["digest"] for answer in answers}) > 1:
        raise ActorcommError(f"the ranks of {job} hold different weights")


def check_weights(job: str, answers: Answers) -> float:
    """One rank has compared them with one process's."""
    check_agreement(job, answers)
    [error] = [float(answer["error"]) for answer in answers if answer["error"] is not None]
    if not error <= ROUNDING:
        raise ActorcommError(
            f"the weights of {job} differ from one process's by {error:.2g} of their change, "
            f"and rounding explains {ROUNDING:g}"
        )
    return error


def _rate(turn: Answers) -> float:
    """By the slowest rank."""
    return float(min(answer["global_batch"] / answer["seconds"] for answer in turn))
