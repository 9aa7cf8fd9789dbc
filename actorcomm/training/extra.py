"""Fills the user's own containers from a peer's, so that their references to them stay good."""

from typing import Any

import numpy as np


def refill(own: Any, peers: Any) -> Any:
    """Make `own` equal to `peers` in place if it can be, and return whichever is to be kept."""
    if isinstance(own, dict) and isinstance(peers, dict):
        items = {key: refill(own.get(key), value) for key, value in peers.items()}
        own.clear()
        for key, value in items.items():  # Not update(), with which a Counter would add.
            own[key] = value
    elif isinstance(own, list) and isinstance(peers, list):
        own[:] = peers
    elif isinstance(own, np.ndarray) and isinstance(peers, np.ndarray):
        if (own.shape, own.dtype) != (peers.shape, peers.dtype) or not own.flags.writeable:
            return peers
        own[...] = peers
    else:
        return peers
    return own
