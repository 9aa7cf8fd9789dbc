"""Random numbers that are the same on every machine and with every version of numpy."""

import hashlib

import numpy as np
import numpy.typing as npt


def seed_of(*parts: int | str) -> int:
    """Of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def noise(seed: int, count: int, first: int = 0) -> npt.NDArray[np.uint32]:
    """Uniform uint32s: a hash of each one's place. The quantizing kernels have the same."""
    x = np.arange(count, dtype=np.uint32) * 0x9E3779B1 + ((seed + first * 0x9E3779B1) & 0xFFFFFFFF)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
