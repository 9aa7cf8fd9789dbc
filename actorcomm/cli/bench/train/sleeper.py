"""A model whose compute is a sleep, and whose weights show which samples have reached them."""

import time

import numpy as np

from actorcomm.arrays.dtypes import Array

RANKS, GLOBAL_BATCH, SAMPLES = 4, 256, 1 << 16
LEARNING_RATE = 2.0**-10  # so low that the last weights still depend on every step

# Sample i pulls the weights towards _PATTERN * _PULLS[i].
_PATTERN = np.linspace(1, 2, 1 << 18, dtype=np.float32)
_PULLS = np.random.default_rng(0).uniform(1, 2, SAMPLES)


def make_params() -> dict[str, Array]:
    return {"weights": np.zeros_like(_PATTERN), "uses": np.zeros(SAMPLES, np.float32)}


def gradients(
    params: dict[str, Array], indices: Array, step_s: float, batch: int = GLOBAL_BATCH
) -> dict[str, Array]:
    """An even share of GLOBAL_BATCH takes `step_s`. Under SGD, each sample adds 1 to its `uses`."""
    time.sleep(step_s * len(indices) * RANKS / GLOBAL_BATCH)
    uses = np.zeros_like(params["uses"])
    np.subtract.at(uses, indices, batch / LEARNING_RATE / len(indices))
    return {"weights": params["weights"] - _PATTERN * float(_PULLS[indices].mean()), "uses": uses}


def audit(params: dict[str, Array], steps: int, batch: int = GLOBAL_BATCH) -> dict[str, float]:
    """Compare with so many unshuffled steps, worked out without a trainer."""
    positions = np.arange(steps * batch) % (SAMPLES - SAMPLES % batch)
    surplus = np.rint(params["uses"]) - np.bincount(positions, minlength=SAMPLES)
    level = 0.0
    for pull in _PULLS[positions].reshape(steps, batch).mean(axis=1):
        level -= LEARNING_RATE * (level - pull)
    return {
        "samples_lost": int(-surplus[surplus < 0].sum()),
        "samples_repeated": int(surplus[surplus > 0].sum()),
        "weight_error": float(np.abs(params["weights"] / (_PATTERN * level) - 1).max()),
    }
