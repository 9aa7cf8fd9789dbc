"""Random numbers that are the same on every machine and with every version of numpy."""

import hashlib
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]  # dtypes.py has it too, but loads the kernels, which need this module.


def seed_of(*parts: int | str) -> int:
    """Of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def noise(seed: int, count: int, first: int = 0) -> Array:
    """Uniform uint32s: a hash of each one's place. The quantizing kernels have the same."""
    x = np.arange(count, dtype=np.uint32) * 0x9E3779B1 + ((seed + first * 0x9E3779B1) & 0xFFFFFFFF)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    hashed: Array = x ^ (x >> 16)
    return hashed
