"""The reductions of native/kernels.c."""

from collections.abc import Callable, Sequence

import numpy as np

from actorcomm.arrays.fallback.views import Array, dtype_of, flat, stretches

_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_FLOATS = ("float16", "bfloat16", "float32", "float64", "longdouble")
_COMPLEXES = ("complex64", "complex128", "clongdouble")
KERNELS = (
    *(f"{op}:{name}" for name in ("bool", *_INTEGERS) for op in ("sum", "prod", "min", "max")),
    *(f"{op}:{name}" for name in _FLOATS for op in ("sum", "mean", "prod", "min", "max")),
    *(f"{op}:{name}" for name in _COMPLEXES for op in ("sum", "mean", "prod")),
)
_IS_X87 = np.finfo(np.longdouble).nmant == 63  # Then a long double fills only 10 of its bytes.

# Which of two zeros np.minimum picks depends on the processor.
_JOINS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": lambda a, b: np.where((b < a) | (b != b), b, a),
    "max": lambda a, b: np.where((b > a) | (b != b), b, a),
}


def combine(kernel: int, target: object, rows: object, count: int, /) -> None:
    to, values = flat(target), flat(rows)
    if not 0 <= kernel < len(KERNELS) or count < 1 or values.size != count * to.size:
        raise ValueError("there is no such kernel, or the lengths differ")
    reduce(kernel, to, list(values.reshape(count, to.size)))


@np.errstate(all="ignore")
def reduce(kernel: int, target: Array, inputs: Sequence[Array]) -> None:
    """All are of bytes, and the target may be one of the inputs."""
    op, _, name = KERNELS[kernel].partition(":")
    dtype, join = dtype_of(name), _JOINS[op]
    if dtype.kind == "c":  # Part by part, since numpy's complex arithmetic rounds differently.
        dtype, join = np.finfo(dtype).dtype, _multiply_pairs if op == "prod" else join
    wide = np.dtype(np.float32) if name in ("float16", "bfloat16") else dtype
    to, rows = target.view(dtype), [each.view(dtype) for each in inputs]
    for part in stretches(to.size):
        loaded = (
            row[part].view(np.uint8) != 0 if name == "bool" else row[part].astype(wide, copy=False)
            for row in rows
        )
        total = next(loaded)
        for values in loaded:
            total = join(total, values)
        to[part] = total / wide.type(len(rows)) if op == "mean" else total
    if _IS_X87 and dtype == np.longdouble:  # The rest must not differ between ranks.
        target.reshape(-1, dtype.itemsize)[:, 10:] = 0


def _multiply_pairs(left: Array, right: Array) -> Array:
    """As in C, a product with an infinite factor or term is infinite, even beside a NaN."""
    x, y = left.reshape(-1, 2), right.reshape(-1, 2)
    product = _product(x, y)
    if (lost := np.isnan(product).all(axis=1)).any():
        x, y = x[lost], y[lost]
        meets = np.isinf(np.hstack((x, y, x * y, x * y[:, ::-1]))).any(axis=1, keepdims=True)
        product[lost] = np.where(meets, np.inf * _product(_direction(x), _direction(y)), np.nan)
    return product.reshape(-1)


def _product(x: Array, y: Array) -> Array:
    (a, b), (c, d) = x.T, y.T
    return np.stack((a * c - b * d, a * d + b * c), axis=1)


def _direction(pairs: Array) -> Array:
    """Of an infinite number, only which parts are so. Otherwise the number, with 0 for NaN."""
    is_infinite, finite = np.isinf(pairs), np.where(np.isnan(pairs), 0, np.abs(pairs))
    sizes = np.where(is_infinite.any(axis=1, keepdims=True), is_infinite, finite)
    signed: Array = np.copysign(sizes, pairs)
    return signed
