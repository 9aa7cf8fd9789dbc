"""The C extension's interface in Python and numpy, for an installation without a compiler.

It gives the same bits, apart from which NaN comes out. Its lanes and links share no memory.
"""

from actorcomm.arrays.fallback.codecs import (
    add_at,
    between,
    dequantize,
    energy,
    narrow,
    orthonormalise,
    outer,
    owe,
    project,
    quantize,
    sum_runs,
    widen,
)
from actorcomm.arrays.fallback.handle import Handle
from actorcomm.arrays.fallback.interpreter import DONE, PAUSED, STALLED
from actorcomm.arrays.fallback.lane import Lane
from actorcomm.arrays.fallback.link import Link
from actorcomm.arrays.fallback.reductions import KERNELS, combine
from actorcomm.arrays.fallback.steps import (
    adam,
    add_fixed,
    add_scaled,
    from_fixed,
    sgd,
    sum_of_squares,
)
from actorcomm.arrays.fallback.views import address, copy_dense

INSTRUCTION_SET = "numpy"
MAX_MEMBERS = 1024
FLAG_BYTES = PIPES_BYTES = 0

__all__ = [
    "DONE",
    "FLAG_BYTES",
    "INSTRUCTION_SET",
    "KERNELS",
    "MAX_MEMBERS",
    "PAUSED",
    "PIPES_BYTES",
    "STALLED",
    "Handle",
    "Lane",
    "Link",
    "adam",
    "add_at",
    "add_fixed",
    "add_scaled",
    "address",
    "between",
    "combine",
    "copy_dense",
    "dequantize",
    "energy",
    "from_fixed",
    "narrow",
    "orthonormalise",
    "outer",
    "owe",
    "project",
    "quantize",
    "sgd",
    "sum_of_squares",
    "sum_runs",
    "widen",
]
