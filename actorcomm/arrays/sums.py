"""Running sums of scaled arrays: in floats, or in integers, whose sum has no order to depend on.

A `total` is dense. The `values` have its shape and side, and any real type and layout. On the GPU,
work is queued on the current stream, and nothing here waits for it.
"""

import numpy as np

from actorcomm.arrays.dtypes import Array


@np.errstate(all="ignore")
def add_scaled(total: Array, values: Array, factor: float, is_first: bool) -> None:
    """Add `factor * values` to float32 or float64, or if `is_first`, write it."""
    if is_first:
        np.multiply(values, factor, out=total, dtype=total.dtype)
    else:
        total += np.multiply(values, factor, dtype=total.dtype)


@np.errstate(all="ignore")
def add_fixed(
    total: Array, values: Array, factor: float, is_first: bool, limit: float, spilled: Array
) -> None:
    """The same for int64, with each product made in float64 and rounded to the nearest integer.

    One that is NaN or beyond `limit` counts as 0, and sets the one int64 in `spilled` to 1.
    """
    products = np.rint(np.multiply(values, factor, dtype=np.float64))
    fits = np.abs(products) <= limit
    spilled |= ~fits.all()
    if is_first:
        total.fill(0)
    total += np.where(fits, products, 0).astype(np.int64)


def from_fixed(out: Array, total: Array, factor: float) -> None:
    """Write `factor * total`, made in float64, to dense float32 or float64."""
    np.multiply(total, factor, out=out, dtype=np.float64, casting="unsafe")
