"""The codecs' loops of native/codecs.c, with every sum in the same order."""

import itertools

import numpy as np

from actorcomm.arrays.fallback.views import (
    STRETCH,
    Array,
    add_up,
    flat,
    reals,
    store,
    stretches,
    total_of,
)
from actorcomm.arrays.noise import noise

LANES = 16
DEPENDENT = 1e-13  # Of a vector that earlier ones leave so little, only rounding is left.


@np.errstate(all="ignore")
def owe(out: Array, values: Array, scale: float, residual: Array | None = None, /) -> float:
    owed, x = reals(out), reals(values)
    for part in stretches(owed.size):
        scaled = x[part] * x.dtype.type(scale)
        owed[part] = scaled if residual is None else scaled + reals(residual)[part]
    return energy(owed)


@np.errstate(all="ignore")
def energy(values: Array, /) -> float:
    lanes, x = np.zeros(LANES), reals(values)
    for part in stretches(x.size):
        add_up(lanes, np.square(x[part], dtype=np.float64))
    return float(total_of(lanes))


def between(places: Array, values: Array, low: int, high: int, /) -> int:
    room, raw, found = flat(places, "int64"), _raw(reals(values)), 0
    for part in stretches(raw.size):
        magnitudes = raw[part] & np.iinfo(raw.dtype).max
        hits = np.flatnonzero((magnitudes >= low) & (magnitudes <= high))[: room.size - found]
        room[found : found + hits.size] = hits + part.start
        found += hits.size
    return found


@np.errstate(all="ignore")
def add_at(total: Array, places: Array, values: Array, /) -> None:
    np.add.at(reals(total), flat(places, "uint32"), reals(values))


@np.errstate(all="ignore")
def quantize(
    codes: Array, scales: Array, values: Array, block: int, bits: int, seed: int, /
) -> None:
    x, packed, all_scales = reals(values), flat(codes), reals(scales)
    for part, blocks, packed_part in _runs_of_blocks(x.size, block, bits):
        rows = x[part].reshape(blocks.stop - blocks.start, -1)
        all_scales[blocks] = _scales_of(rows, bits, seed >= 0)
        loose = _codes_of(rows, all_scales[blocks, None], bits, seed, part.start)
        if bits < 8:
            single = np.unpackbits(loose.reshape(-1, 1), axis=1, count=bits, bitorder="little")
            loose = np.packbits(single, bitorder="little")
        packed[packed_part] = loose.reshape(-1)


@np.errstate(all="ignore")
def dequantize(
    out: Array, codes: Array, scales: Array, block: int, bits: int, sign: int, /
) -> None:
    to, packed, all_scales = reals(out), flat(codes), reals(scales)
    for part, blocks, packed_part in _runs_of_blocks(to.size, block, bits):
        target, loose = to[part].reshape(blocks.stop - blocks.start, -1), packed[packed_part]
        if bits < 8:
            single = np.unpackbits(loose, count=target.size * bits, bitorder="little")
            loose = np.packbits(single.reshape(-1, bits), axis=1, bitorder="little")
        levels = loose.reshape(target.shape).astype(to.dtype)
        levels = 2 * levels - 1 if bits == 1 else levels - _highest(bits)
        _put(target, levels * all_scales[blocks, None], sign)


@np.errstate(all="ignore")
def narrow(halves: Array, values: Array, is_bfloat16: bool, /) -> None:
    to, x = _halves(halves, is_bfloat16), reals(values)
    for part in stretches(x.size):
        store(to[part], x[part])


@np.errstate(all="ignore")
def widen(out: Array, halves: Array, is_bfloat16: bool, sign: int, /) -> None:
    to, x = reals(out), _halves(halves, is_bfloat16)
    for part in stretches(x.size):
        _put(to[part], x[part].astype(np.float32), sign)


@np.errstate(all="ignore")
def project(out: Array, basis: Array, matrix: Array, rank: int, on_rows: bool, /) -> None:
    to, vectors = reals(out).reshape(rank, -1), reals(basis).reshape(rank, -1)
    rows, columns = (to.shape[1], vectors.shape[1])[:: 1 if on_rows else -1]
    x, to[...] = reals(matrix).reshape(rows, columns), 0
    for part in _stretches_of_rows(rows, columns):
        for target, vector in zip(to, vectors, strict=True):
            if on_rows:
                target[part] = _row_sums(x[part] * vector)
            else:
                add_up(target, (vector[part, None] * x[part]).reshape(-1))


@np.errstate(all="ignore")
def outer(out: Array, left: Array, right: Array, rank: int, sign: int, /) -> float:
    p, q = reals(left).reshape(rank, -1), reals(right).reshape(rank, -1)
    to, lanes = reals(out).reshape(p.shape[1], q.shape[1]), np.zeros(LANES)
    for part in _stretches_of_rows(*to.shape):
        sums = p[0, part, None] * q[0]
        for k in range(1, rank):
            sums += p[k, part, None] * q[k]
        _put(to[part], sums, sign)
        squares = np.square(to[part], dtype=np.float64)
        # Each row starts at the first lane.
        add_up(lanes, np.pad(squares, ((0, 0), (0, -q.shape[1] % LANES))).reshape(-1))
    return float(total_of(lanes))


@np.errstate(all="ignore")
def sum_runs(out: Array, rows: Array, order: Array, starts: Array, width: int, /) -> None:
    if width:
        to, x = reals(out).reshape(-1, width), reals(rows).reshape(-1, width)
        to[...] = -0.0  # Adding a number to it gives that number, even a zero of either sign.
        runs = np.repeat(np.arange(len(to)), np.diff(starts))
        np.add.at(to, runs, x[order[starts[0] : starts[-1]]])


@np.errstate(all="ignore")
def orthonormalise(vectors: Array, count: int, /) -> None:
    rows = reals(vectors).reshape(count, -1)
    for number, own in enumerate(rows):
        if (top := np.abs(own).max(initial=0)) == 0:
            continue
        own /= top  # or the squares could overflow
        before = np.sqrt(_row_sums(own * own))
        for other in 2 * [*rows[:number]]:
            own -= _row_sums(own * other) * other
        norm = np.sqrt(_row_sums(own * own))
        own *= 0 if norm <= DEPENDENT * before else 1 / norm


def _put(target: Array, values: Array, sign: int) -> None:
    if not sign:
        target[...] = values
    else:
        (np.add if sign > 0 else np.subtract)(target, values, out=target)


def _raw(values: Array) -> Array:
    return values.view(f"i{values.itemsize}")


def _halves(dense: Array, is_bfloat16: bool) -> Array:
    return flat(dense, "bfloat16" if is_bfloat16 else "float16")


def _stretches_of_rows(rows: int, columns: int) -> list[slice]:
    return list(stretches(rows, STRETCH // (columns + 1) + 1))


def _row_sums(terms: Array) -> Array:
    add_up(lanes := np.zeros((*terms.shape[:-1], LANES), terms.dtype), terms)
    sums: Array = total_of(lanes)
    return sums


def _runs_of_blocks(size: int, block: int, bits: int) -> list[tuple[slice, slice, slice]]:
    """The values, scales and packed codes of each. A short last block is a run of its own."""
    edges = sorted({*range(0, size, (STRETCH // block + 1) * block), size - size % block, size})
    return [
        (
            slice(start, end),
            slice(start // block, -(-end // block)),
            slice(start * bits // 8, -(-end * bits // 8)),
        )
        for start, end in itertools.pairwise(edges)
    ]


def _highest(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def _scales_of(rows: Array, bits: int, is_stochastic: bool) -> Array:
    if bits == 1 and not is_stochastic:
        means: Array = _row_sums(np.abs(rows, dtype=np.float64)) / rows.shape[1]
        return means
    top, smallest = np.abs(rows).max(axis=1), np.finfo(rows.dtype).smallest_normal
    scales: Array = top / max(1, _highest(bits))
    scales[(top > 0) & (scales < smallest)] = smallest  # Its inverse must be finite.
    return scales


def _codes_of(rows: Array, scales: Array, bits: int, seed: int, first: int) -> Array:
    """A code is its level plus the highest level. With one bit, it says whether that is above 0."""
    highest, inverse = _highest(bits), np.where(scales > 0, 1 / scales, 0)
    most = max(1, 2 * highest)
    if seed >= 0:
        factor, zero = (inverse / 2, 0.5) if bits == 1 else (inverse, highest)
        dither = (noise(seed, rows.size, first) >> 16).astype(rows.dtype).reshape(rows.shape)
        codes = np.minimum(np.trunc(rows * factor + zero + dither * 2.0**-16), most)
    else:
        codes = _raw(rows) > 0 if bits == 1 else np.rint(rows * inverse) + highest
    return np.where(np.isfinite(scales), codes, most).astype(np.uint8)
