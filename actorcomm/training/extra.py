"""Fills the user's own containers from a peer's, so that their references to them stay good."""

from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides


def refill(own: Any, peers: Any) -> Any:
    """Make `own` equal to `peers` in place if it can be, and return whichever is to be kept."""
    if isinstance(own, dict) and isinstance(peers, dict):
        items = {key: refill(own.get(key), value) for key, value in peers.items()}
        own.clear()
        for key, value in items.items():  # Not update(), with which a Counter would add.
            own[key] = value
    elif isinstance(own, list) and isinstance(peers, list):
        own[:] = peers
    elif _is_array(own) and _is_array(peers):
        is_writable = sides.on_gpu(own) or own.flags.writeable
        if (own.shape, own.dtype) != (peers.shape, peers.dtype) or not is_writable:
            return sides.convert(peers, gpu=sides.on_gpu(own))
        sides.copy(own, peers)
    else:
        return peers
    return own


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or foreign.is_cupys(value)
