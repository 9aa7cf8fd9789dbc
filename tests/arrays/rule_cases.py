"""Rules and types that between them take every branch of the update kernels."""

import dataclasses

import numpy as np

from actorcomm.arrays.dtypes import by_name
from actorcomm.arrays.launch import FORMATS
from actorcomm.optim import SGD, Adam, AdamW, AveragedAdam

RULES = [
    SGD(),
    SGD(np.float64(0.1), weight_decay=np.float32(0.1)),
    SGD(0.1, momentum=0.9),
    SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    Adam(0.1, betas=(0.0, 0.0), eps=0),
    Adam(0.1, weight_decay=0.3),
    AdamW(np.float64(0.1), betas=(0.5, 0.8), eps=0.01, weight_decay=0.3),
    AveragedAdam(0.1, gamma=0.9, warmup=2),
    AveragedAdam(0.1, block=2),
]
# Of the weights, and of their gradient.
TYPES = [(by_name(stored), by_name(real)) for stored in FORMATS for real in ("float32", "float64")]


def without_kernel(rule):
    class Replaced(type(rule)):
        def update(self, *arguments):
            super().update(*arguments)

    return Replaced(**dataclasses.asdict(rule))
