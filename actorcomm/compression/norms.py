"""Sums of squares, which serve as the check for inf and NaN too."""

import math
from typing import Any

import numpy as np

from actorcomm.arrays import kernels, loops, sides
from actorcomm.arrays.dtypes import Array, is_narrow_float


def energy(flat: Array) -> float:
    return kernels.sum_of_squares([flat]) if sides.on_gpu(flat) else loops.energy(flat)


def is_finite(flat: Array, its_energy: float | None = None) -> bool:
    if its_energy is None and not is_narrow_float(flat.dtype):
        its_energy = energy(flat)
    if its_energy is not None and math.isfinite(its_energy):
        return True
    verdict: Any = np.isfinite(flat).all()  # The squares of a float64 can overflow by themselves.
    return bool(sides.convert(verdict, gpu=False))


def owe(out: Array, values: Array, scale: float, residual: Array | None) -> float:
    """Write `scale * values + residual`, and return its energy."""
    if not scale:
        out.fill(0)  # What has no weight may well be NaN.
        values = out
    elif sides.on_gpu(out) or values.dtype != out.dtype:
        sides.copy(out, values)
        values = out
    rest = () if residual is None else (sides.convert(residual, gpu=sides.on_gpu(out)),)
    if not sides.on_gpu(out):
        return loops.owe(out, values, scale, *rest)
    if scale != 1:
        out *= scale
    if rest:
        out += rest[0]
    return energy(out)
