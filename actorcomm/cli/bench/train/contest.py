"""We and torch's own rival train the same model in turns, in processes of their own."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actorcomm.cli.bench.train import memory
from actorcomm.cli.bench.train.ranks import start_ranks
from actorcomm.errors import ActorcommError

OURS = "actorcomm"
RANKS = 2
WARM_UP_STEPS = 2  # DDP rebuilds its buckets after the first.
ROUNDING = 1e-3  # between the sides' weights, as a share of how far training has moved them

Answers = Sequence[Mapping[str, Any]]  # one from each rank


class Contest(NamedTuple):
    model: str
    optimizer: str
    target: float  # our steps a second over the rival's
    rival: str = "DDP"
    zero_stage: int = 0
    is_backend: bool = (
        False  # whether our side is the rival's script on our backend, or the Trainer
    )


CONTESTS = {
    "mlp": Contest("mlp", "sgd", 1.2),
    "gpt": Contest("gpt", "adamw", 1.0),
    "ddp-mlp": Contest("mlp", "sgd", 1.0, is_backend=True),
    "ddp-gpt": Contest("gpt", "adamw", 1.0, is_backend=True),
    "zero1": Contest("wide gpt", "adam", 1.0, "ZeroRedundancyOptimizer", 1),
    "zero3": Contest("wide gpt", "adam", 1.0, "FSDP2", 3),
}


def run_contest(
    part: str, optimizer: str | None, threads: int, rounds: int, steps: int
) -> dict[str, Any]:
    contest = CONTESTS[part]
    optimizer, rival = optimizer or contest.optimizer, contest.rival
    with contextlib.ExitStack() as stack:
        crews = [
            stack.enter_context(
                start_ranks(name, RANKS, "contest_rank", name, part, optimizer, threads)
            )
            for name in (OURS, rival)
        ]
        for crew in crews:
            for _ in range(RANKS):
                crew.accept()
            crew.ask_all(steps=WARM_UP_STEPS)
        turns: dict[str, list[Answers]] = {OURS: [], rival: []}
        for number in range(rounds):
            for crew in reversed(crews) if number % 2 else crews:
                turns[crew.name].append(crew.ask_all(steps=steps))
        ours, theirs = (crew.ask_all() for crew in crews)
        difference = compare_weights(ours, theirs)
        gradient_bytes = np.load(ours[0]["path"], mmap_mode="r").nbytes
        has_sizes = memory.IS_MEASURABLE and not contest.zero_stage
        sizes = _memory(turns, gradient_bytes, ours[0]["node"]) if has_sizes else None
    seconds = {
        library: [max(answer["seconds"] for answer in turn) for turn in own]
        for library, own in turns.items()
    }
    rates = {library: 1 / statistics.median(own) for library, own in seconds.items()}
    return {
        "model": contest.model,
        "rival": rival,
        "zero_stage": contest.zero_stage,
        "is_backend": contest.is_backend,
        "optimizer": optimizer,
        "threads": threads,
        "steps_per_second": rates,
        "speed": rates[OURS] / rates[rival],
        "speed_by_round": np.divide(seconds[rival], seconds[OURS]).tolist(),
        "target": contest.target,
        "weight_difference": difference,
        "memory": sizes,
    }


def compare_weights(ours: Answers, theirs: Answers) -> float:
    """The greatest distance of a rank's from the rival's, over how far those have moved."""
    reference, *others = (np.load(answer["path"]) for answer in (*theirs, *ours))
    distance = np.max([np.linalg.norm(weights - reference) for weights in others])
    if not (difference := float(distance / theirs[0]["moved"])) <= ROUNDING:
        raise ActorcommError(
            f"the two sides ended at different weights: they are {difference:.2g} times as "
            f"far apart as they have moved, and rounding explains {ROUNDING:g}"
        )
    return difference


def _memory(
    turns: Mapping[str, Sequence[Answers]], gradient_bytes: int, node_pid: int
) -> dict[str, Any]:
    peaks = {
        library: max(sum(answer["bytes"] for answer in turn) for turn in own) // RANKS
        for library, own in turns.items()
    }
    return {
        "peak_bytes_per_rank": peaks,
        "gradient_bytes": gradient_bytes,
        "target_bytes": peaks["DDP"] + gradient_bytes,
        "node_bytes": memory.held_bytes(node_pid),
    }
