"""The Trainer and DDP train the same model in alternating turns, each in processes of its own."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.train import memory
from actorcomm.errors import ActorcommError

OURS, DDP = "actorcomm", "DDP"
RANKS = 2
WARM_UP_STEPS = 2  # DDP rebuilds its buckets after the first.
ROUNDING = 1e-3  # between the sides' weights, as a share of how far training has moved them

Answers = Sequence[Mapping[str, Any]]  # one from each rank


class Model(NamedTuple):
    optimizer: str
    target: float  # our steps a second over DDP's


MODELS = {"mlp": Model("sgd", 1.2), "gpt": Model("adamw", 1.0)}


def run_contest(
    model: str, optimizer: str | None, threads: int, rounds: int, steps: int
) -> dict[str, Any]:
    optimizer = optimizer or MODELS[model].optimizer
    with contextlib.ExitStack() as stack:
        crews = [_start(stack, library, model, optimizer, str(threads)) for library in (OURS, DDP)]
        for crew in crews:
            for _ in range(RANKS):
                crew.accept()
            crew.ask_all(steps=WARM_UP_STEPS)
        turns: dict[str, list[Answers]] = {OURS: [], DDP: []}
        for number in range(rounds):
            for crew in reversed(crews) if number % 2 else crews:
                turns[crew.name].append(crew.ask_all(steps=steps))
        ours, theirs = (crew.ask_all() for crew in crews)
        difference = compare_weights(ours, theirs)
        gradient_bytes = np.load(ours[0]["path"], mmap_mode="r").nbytes
        sizes = _memory(turns, gradient_bytes, ours[0]["node"]) if memory.IS_MEASURABLE else None
    seconds = {
        library: [max(answer["seconds"] for answer in turn) for turn in own]
        for library, own in turns.items()
    }
    rates = {library: 1 / statistics.median(own) for library, own in seconds.items()}
    return {
        "model": model,
        "optimizer": optimizer,
        "threads": threads,
        "steps_per_second": rates,
        "speed": rates[OURS] / rates[DDP],
        "speed_by_round": np.divide(seconds[DDP], seconds[OURS]).tolist(),
        "target": MODELS[model].target,
        "weight_difference": difference,
        "memory": sizes,
    }


def compare_weights(ours: Answers, theirs: Answers) -> float:
    """The greatest distance of a rank's from DDP's, over the distance that those have moved."""
    reference, *others = (np.load(answer["path"]) for answer in (*theirs, *ours))
    distance = np.max([np.linalg.norm(weights - reference) for weights in others])
    if not (difference := float(distance / theirs[0]["moved"])) <= ROUNDING:
        raise ActorcommError(
            f"the Trainer and DDP ended at different weights: they are {difference:.2g} times as "
            f"far apart as they have moved, and rounding explains {ROUNDING:g}"
        )
    return difference


def _start(stack: contextlib.ExitStack, library: str, *settings: str) -> Crew:
    script = ["-m", "actorcomm.cli.bench.train.contest_rank", library, *settings]
    commands = stack.enter_context(Placement.on_loopback(RANKS, 1, "auto").commands(script))
    return stack.enter_context(Crew(library, commands))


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
        "target_bytes": peaks[DDP] + gradient_bytes,
        "node_bytes": memory.held_bytes(node_pid),
    }
