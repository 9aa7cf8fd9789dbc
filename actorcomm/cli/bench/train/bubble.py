"""How much of its time a pipeline of sleeping stages is idle, beside the formula."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from actorcomm.cli.bench.train.ranks import start_ranks
from actorcomm.errors import ActorcommError

STAGES, CHUNKS = 4, 8
SCHEDULES = ("gpipe", "1f1b")
TOLERANCE = 0.05
ROUNDING = 1e-4  # of a gradient, relative

Answers = Sequence[Mapping[str, Any]]  # one from each stage


def run_bubble(chunk_s: float, steps: int) -> dict[str, Any]:
    with start_ranks("the pipeline", STAGES, "bubble_rank", chunk_s) as crew:
        for _ in range(STAGES):
            crew.accept()
        taken = {name: [crew.ask_all(schedule=name) for _ in range(steps)] for name in SCHEDULES}
    return {
        "chunk_s": chunk_s,
        "steps": steps,
        "idle_share": {
            name: statistics.median(idle_share(step, chunk_s) for step in own)
            for name, own in taken.items()
        },
        "formula": (STAGES - 1) / (CHUNKS + STAGES - 1),
        "tolerance": TOLERANCE,
        "gradient_error": max(check_gradients(step) for own in taken.values() for step in own),
    }


def idle_share(step: Answers, chunk_s: float) -> float:
    """All but the sleep that was asked for is idle, from the first start to the last end."""
    seconds: float = max(each["ended"] for each in step) - min(each["began"] for each in step)
    return 1 - CHUNKS * chunk_s / seconds


def check_gradients(step: Answers) -> float:
    if not (error := float(np.max([each["error"] for each in step]))) <= ROUNDING:
        raise ActorcommError(
            f"the pipeline's gradients are off by {error:.2g}, where rounding explains {ROUNDING:g}"
        )
    return error
