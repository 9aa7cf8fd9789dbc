"""Optimizers for numpy and CuPy arrays, and for torch modules."""

from actorcomm.optim.adam import Adam, AdamW, AveragedAdam
from actorcomm.optim.rules import Rule
from actorcomm.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "AveragedAdam", "Rule"]
