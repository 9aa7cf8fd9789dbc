"""Optimizers for numpy and CuPy arrays, and for torch modules."""

from typing import TYPE_CHECKING

from actorcomm import _lazy

if TYPE_CHECKING:
    from actorcomm.optim.adam import Adam, AdamW, AveragedAdam
    from actorcomm.optim.rules import Rule
    from actorcomm.optim.sgd import SGD
else:
    # Every rank runs the optimizer actor, but few use these.
    _HOMES = {
        "Adam": "optim.adam",
        "AdamW": "optim.adam",
        "AveragedAdam": "optim.adam",
        "Rule": "optim.rules",
        "SGD": "optim.sgd",
    }
    __getattr__, __dir__ = _lazy.offer(__name__, _HOMES)

__all__ = ["SGD", "Adam", "AdamW", "AveragedAdam", "Rule"]
