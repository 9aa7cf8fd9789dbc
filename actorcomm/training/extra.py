"""The user's own state. It is filled in place from a peer's, so that references to it stay good."""

from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument
from actorcomm.optim.learner import copy_beside


def check_extra(extra: object) -> dict[Any, Any]:
    if extra is not None and not isinstance(extra, dict):
        raise InvalidArgument(f"extra must be a dict; got {type(extra).__name__}")
    return {} if extra is None else extra


def export(own: Any) -> Any:
    """In a dict, an object such as a scheduler stands for its `state_dict()`."""
    if _is_stateful(own):
        return own.state_dict()
    return {key: export(value) for key, value in own.items()} if isinstance(own, dict) else own


def refill(own: Any, peers: Any) -> Any:
    """Make `own` equal to `peers` in place if it can be, and return whichever is to be kept."""
    if _is_stateful(own):
        own.load_state_dict(refill(own.state_dict(), peers))
    elif isinstance(own, dict) and isinstance(peers, dict):
        items = {key: refill(own.get(key), value) for key, value in peers.items()}
        own.clear()
        for key, value in items.items():  # Not update(), with which a Counter would add.
            own[key] = value
    elif isinstance(own, list) and isinstance(peers, list):
        own[:] = map(refill, own, peers) if len(own) == len(peers) else _detached(peers)
    elif _is_array(own) and _is_array(peers):
        return _refill_array(own, peers)
    else:
        return _detached(peers)
    return own


def _refill_array(own: Any, peers: Any) -> Any:
    target, source = as_array(own, "extra"), as_array(peers, "extra")
    is_writable = sides.on_gpu(target) or target.flags.writeable
    if (target.shape, target.dtype) == (source.shape, source.dtype) and is_writable:
        sides.copy(target, source)
        return own
    moved = sides.convert(source, gpu=sides.on_gpu(target)).copy()
    return foreign.as_tensor(moved) if foreign.is_tensor(own) else moved


def _detached(value: Any) -> Any:
    """What arrives views one buffer, with the weights in it too, and must not keep that alive."""
    if isinstance(value, dict):
        return {key: _detached(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_detached, value))
    return copy_beside(value, value) if _is_array(value) else value


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or foreign.is_cupys(value) or foreign.is_tensor(value)
