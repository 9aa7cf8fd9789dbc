"""The order in which a pipeline's stage works, and which layers it gets. It is pure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SCHEDULES = ("1f1b", "gpipe")


class Turn(NamedTuple):
    is_forward: bool
    chunk: int


def turns(schedule: str, stage: int, stages: int, chunks: int) -> list[Turn]:
    """The two differ only in how far the forward passes run ahead of the backward ones."""
    lead = chunks if schedule == "gpipe" else min(chunks, stages - stage)
    order = [Turn(True, chunk) for chunk in range(lead)]
    for chunk in range(chunks):
        order.append(Turn(False, chunk))
        if chunk + lead < chunks:
            order.append(Turn(True, chunk + lead))
    return order


def partition(costs: Sequence[float], stages: int) -> list[int]:
    """How many costs in a row each stage gets, so that the dearest stage is as cheap as can be.

    Of several such ways it takes the most even, by the sum of squares.
    """
    ends = np.cumsum([0.0, *costs])
    spans = ends[None, :] - ends[:, None]  # by a stage's first layer and its end
    spans[np.tril_indices(len(ends))] = np.inf
    dearest = spans[0]
    for _ in range(stages - 1):
        dearest = np.maximum(dearest[:, None], spans).min(0)
    squares = np.where(spans <= dearest[-1], spans**2, np.inf)
    least, starts = squares[0], []
    for _ in range(stages - 1):
        ways = least[:, None] + squares
        least = ways.min(0)
        starts.append(ways.argmin(0))
    bounds = [len(costs)]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return [*map(int, np.diff([0, *reversed(bounds)]))]
