"""Update rules for dicts of arrays, and the actor that applies them."""

from actorcomm.optim.rules import SGD, AdamW

__all__ = ["SGD", "AdamW"]
