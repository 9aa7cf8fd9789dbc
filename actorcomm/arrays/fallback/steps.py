"""The loops of native/sums.c and native/updates.c, which round in the same places."""

from typing import Any

import numpy as np

from actorcomm.arrays.fallback.views import (
    FORMATS,
    Array,
    add_up,
    flat,
    reals,
    store,
    stretches,
    total_of,
)

LARGEST_FIXED = float(np.nextafter(2.0**63, 0))


@np.errstate(all="ignore")
def add_scaled(total: Array, values: Array, format: int, factor: float, is_first: int, /) -> None:
    sums, x = reals(total), flat(values, FORMATS[format])
    for part in stretches(sums.size):
        scaled = x[part].astype(sums.dtype, copy=False) * factor
        sums[part] = scaled if is_first else sums[part] + scaled


@np.errstate(all="ignore")
def add_fixed(
    total: Array,
    values: Array,
    format: int,
    factor: float,
    is_first: int,
    limit: float,
    spilled: Array,
    /,
) -> None:
    sums, x = flat(total, "int64"), flat(values, FORMATS[format])
    for part in stretches(sums.size):
        whole = np.rint(x[part].astype(np.float64) * factor)
        if not (fits := np.abs(whole) <= min(limit, LARGEST_FIXED)).all():
            whole[~fits], spilled[...] = 0, 1
        fixed = whole.astype(np.int64)
        sums[part] = fixed if is_first else sums[part] + fixed


@np.errstate(all="ignore")
def from_fixed(total: Array, out: Array, format: int, factor: float, /) -> None:
    sums, to = flat(total, "int64"), flat(out, FORMATS[format])
    for part in stretches(sums.size):
        to[part] = sums[part].astype(np.float64) * factor


@np.errstate(all="ignore")
def sum_of_squares(arrays: tuple[Array, ...], rows: int, columns: int, /) -> float:
    lanes, row = np.zeros(rows * columns), np.zeros(columns)
    for x in map(reals, arrays):
        for part in stretches(x.size, lanes.size):
            lanes[: x[part].size] += np.square(x[part], dtype=np.float64)
    add_up(row, lanes)
    return float(total_of(row))


@np.errstate(all="ignore")
def sgd(gradient: Array, weights: Array, format: int, scale: float, /, *rule: Any) -> None:
    velocity, lr, momentum, decay, is_nesterov = rule
    slopes, stored = reals(gradient), flat(weights, FORMATS[format])
    for part in stretches(slopes.size):
        wide, slope = _decayed(stored[part], slopes[part] * scale, decay)
        if velocity is not None:
            faster = reals(velocity)[part]
            faster[...] = faster * momentum + slope
            slope = slope + momentum * faster if is_nesterov else faster
        store(stored[part], wide - slope * lr)


@np.errstate(all="ignore")
def adam(gradient: Array, weights: Array, format: int, scale: float, /, *rule: Any) -> None:
    means, squares, beta1, rest1, beta2, rest2, correction, eps, rate, *others = rule
    decay, kept, averages, share = others
    slopes, stored = reals(gradient), flat(weights, FORMATS[format])
    for part in stretches(slopes.size):
        wide, slope = _decayed(stored[part], slopes[part] * scale, decay)
        mean, square = reals(means)[part], reals(squares)[part]
        mean[...] = mean * beta1 + rest1 * slope
        square[...] = square * beta2 + slope * slope * rest2
        store(stored[part], wide * kept - mean / (np.sqrt(square) / correction + eps) * rate)
        if averages is not None:
            average, rounded = reals(averages)[part], stored[part].astype(slopes.dtype)
            is_whole = slopes.dtype.type(share) >= 1
            average[...] = rounded if is_whole else average + (rounded - average) * share


def _decayed(weights: Array, slope: Array, decay: float) -> tuple[Array, Array]:
    """The weights in the slope's type, and the slope with their part in it."""
    wide = weights.astype(slope.dtype, copy=False)
    return wide, slope + decay * wide if slope.dtype.type(decay) > 0 else slope
