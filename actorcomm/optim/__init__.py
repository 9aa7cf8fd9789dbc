"""Update rules for dicts of arrays, and the actor that applies them."""

from actorcomm.optim.adam import Adam, AdamW, AveragedAdam
from actorcomm.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "AveragedAdam"]
