"""Has a DataLoader's workers load the micro-batches that this rank will get if nothing changes."""

import multiprocessing
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from actorcomm.arrays.dtypes import Array
from actorcomm.training.sources import MicroBatch

AHEAD = 2  # micro-batches for each worker


class Order(NamedTuple):
    micro: MicroBatch
    indices: Array
    seed: int


class _Plan:
    """The DataLoader's sampler."""

    def __init__(self) -> None:
        self.orders: Iterator[Order] = iter(())
        self.given: deque[MicroBatch] = deque()  # to workers, and not yet taken

    def __iter__(self) -> Iterator[Order]:
        for order in self.orders:
            self.given.append(order.micro)
            yield order


class Prefetcher:
    """The workers start with the first plan, and outlast later ones."""

    def __init__(self, loading: Any, workers: int, pins: bool) -> None:
        self._plan, self._batches = _Plan(), iter(())
        self._loader = data.DataLoader(
            loading,
            batch_size=None,
            sampler=self._plan,
            collate_fn=unchanged,
            num_workers=workers,
            prefetch_factor=AHEAD,
            multiprocessing_context=start_method(),
            persistent_workers=True,
            pin_memory=pins,
            generator=torch.Generator(),  # It would draw from the user's.
        )

    def follow(self, orders: Iterator[Order]) -> None:
        """In place of the earlier plan, whose micro-batches are thrown away."""
        self._plan.orders, self._plan.given = orders, deque()
        self._batches = iter(self._loader)

    def has_next(self, micro: MicroBatch) -> bool:
        return bool(self._plan.given) and self._plan.given[0] == micro

    def take(self) -> Any:
        self._plan.given.popleft()
        return next(self._batches)

    def close(self) -> None:
        """The workers end with the last reference to them."""
        self._plan.orders, self._plan.given = iter(()), deque()
        self._loader, self._batches = None, iter(())


def start_method() -> str | None:
    """Python 3.14's default, a fork server, would run an unguarded script again in each worker."""
    is_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.version_info >= (3, 14) and not is_spawn else None


def unchanged(value: Any) -> Any:
    return value
