"""The codecs' formulas, written out in numpy."""

import ml_dtypes
import numpy as np


def by_block(values, block, function):
    return np.concatenate(
        [function(values[at : at + block]) for at in range(0, len(values), block)]
    )


def steps(values, bits, block):
    highest = max(1, 2 ** (bits - 1) - 1)
    return by_block(values, block, lambda part: np.full(len(part), np.abs(part).max() / highest))


def quantized(values, bits, block=256):
    if bits == 1:
        return by_block(values, block, lambda part: np.where(part > 0, 1, -1) * np.abs(part).mean())
    step = steps(values, bits, block)
    return np.rint(values / np.where(step, step, 1)) * step


def largest(values, k):
    return values * (np.abs(values) >= np.sort(np.abs(values))[-k])


def halved(name):
    dtype = np.float16 if name == "fp16" else ml_dtypes.bfloat16
    return lambda values: values.astype(np.float32).astype(dtype).astype(values.dtype)


def gathered(owed, compress):
    """The sum, from each rank's row of `owed`, which is left with the residuals."""
    sent = np.array([compress(row) for row in owed])
    owed -= sent
    return sent.sum(axis=0)


def shared_out(owed, compress, divisor):
    """The same where each rank owns some blocks, and rounds their sum once more."""
    ranks, size = owed.shape
    total, blocks = np.zeros(size), -(-size // 256)
    for owner in range(ranks):
        share = slice(blocks * owner // ranks * 256, blocks * (owner + 1) // ranks * 256)
        for other in set(range(ranks)) - {owner}:
            sent = compress(owed[other, share])
            owed[other, share] -= sent
            owed[owner, share] += sent
        total[share] = compress(owed[owner, share] / divisor)
        owed[owner, share] -= total[share] * divisor
    return total
