"""The inner loops: the lane, links and kernels. _native.pyi documents them."""

from actorcomm.arrays._native import *  # noqa: F403
