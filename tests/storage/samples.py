"""Values to store, and an exact comparison."""

import math
import struct

import numpy as np

from actorcomm import storage
from actorcomm.arrays.dtypes import NAMES, by_name

PLAIN = [
    *(None, True, False, 0, -1, 1 << 53, (1 << 53) + 1, -(1 << 200), 0.1, -0.0, 1.0, 5e-324),
    *(math.nan, math.inf, -math.inf, complex(math.inf, -0.0), "", 'é"\n\0', "\udcff", "nan"),
    *(b"", bytes(range(256)), "__outline__", "__metadata__", "a.b", "../x", "dict"),
]
SHAPES = [(), (0,), (2, 0, 3), (1,), (7,), (3, 4), (2, 3, 2)]


def random_array(rng, name, shape):
    dtype = by_name(name)
    bits = rng.integers(0, 2 if name == "bool" else 256, math.prod(shape) * dtype.itemsize, "u1")
    return bits.view(dtype).reshape(shape)


def random_value(rng, depth=0):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    match rng.integers(0 if depth else 3, 6 if depth < 3 else 3):
        case 0:
            return pick(PLAIN)
        case 1:
            array = random_array(rng, pick(NAMES), pick(SHAPES))
            return pick([array, array.T, array[::-2] if array.ndim else array])
        case 2:
            return by_name(pick(NAMES)).type(rng.integers(2))
        case 3 | 4:
            return pick([list, tuple])(random_value(rng, depth + 1) for _ in range(rng.integers(5)))
    keys = [*PLAIN, (1, "a"), np.int16(7), 1 << 20000]
    return {pick(keys): random_value(rng, depth + 1) for _ in range(rng.integers(6))}


def exactly(value):
    """Something that is equal only if all types, orders and bits are."""
    if isinstance(value, dict):
        return dict, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(exactly, value)]
    if isinstance(value, np.ndarray | np.generic):
        data = np.asarray(value).tobytes()
        if value.dtype.char in "gG" and np.finfo(value.dtype).nmant == 63:  # 6 bytes of padding
            data = [data[at : at + 10] for at in range(0, len(data), 16)]
        return type(value), value.dtype, value.shape, data
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def save(folder, step=0, **parts):
    draft = storage.Draft.begin(folder, 1, step)
    seals = {name: draft.write(name, storage.flatten(value, name)) for name, value in parts.items()}
    draft.publish(storage.Manifest(1, step, seals))
    draft.close()
    return draft.published


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".actorcomm-lock")


def flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
