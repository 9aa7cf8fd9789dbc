"""A rank's memory at each ZeRO stage, beside the paper's formula. Each job has new processes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from actorcomm.cli.bench.train.ranks import start_ranks
from actorcomm.errors import ActorcommError

RANKS, STEPS = 4, 4
WIDTH, LAYERS = 512, 32
TOLERANCE = 0.2
ROUNDING = 1e-3  # of a step's loss, as a share of how far training has moved the loss
JOBS = ((0, 1), *itertools.product((1, 2, 3), (1, 2)))  # stage and replicas
SHARDED_BYTES = (0, 8, 12, 16)  # by stage, of a parameter's 16: moments, gradient and weight


def bytes_per_parameter(zero_stage: int, replicas: int) -> float:
    sharded = SHARDED_BYTES[zero_stage]
    return 16 - sharded + sharded * replicas / RANKS


def run_footprint() -> dict[str, Any]:
    jobs, losses = [], []
    for stage, replicas in JOBS:
        answers = _run_job(stage, replicas)
        losses += [answer["losses"] for answer in answers]
        parameters = answers[0]["parameters"]
        peaks = {key: max(each[key] for each in answers) for key in ("start_bytes", "steps_bytes")}
        formula = round(parameters * bytes_per_parameter(stage, replicas))
        jobs.append({"zero_stage": stage, "replicas": replicas, "formula_bytes": formula, **peaks})
    return {
        "parameters": parameters,
        "jobs": jobs,
        "tolerance": TOLERANCE,
        "loss_difference": compare_losses(losses),
    }


def compare_losses(losses: Sequence[Sequence[float]]) -> float:
    """The greatest distance from the first rank's, over how far those have moved."""
    distance = np.abs(np.subtract(losses, losses[0])).max()
    if not (difference := float(distance / np.ptp(losses[0]))) <= ROUNDING:
        raise ActorcommError(
            f"the stages had different losses: they are {difference:.2g} times as far apart as "
            f"they have moved, and rounding explains {ROUNDING:g}"
        )
    return difference


def _run_job(stage: int, replicas: int) -> list[dict[str, Any]]:
    with start_ranks(f"stage {stage}", RANKS, "footprint_rank", stage, replicas) as crew:
        for _ in range(RANKS):
            crew.accept()
        return crew.ask_all()
