import numpy as np
import pytest

from actorcomm.schedules.crossing import gpu_shares, is_folding_cheaper
from actorcomm.schedules.network import Link, LinkHistory
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.planner import Planner

LARGE = Pattern(Kind.ALL_REDUCE, (25 << 20,), np.dtype("f4"))


@pytest.mark.parametrize(
    ("nodes", "gpus", "bytes_per_s", "folds"),
    [
        ((0, 0, 0, 0), (0, 2), 1e8, True),
        ((0, 0, 0, 0), (1,), 1e8, False),
        ((0, 0, 0, 0, 1), (0, 1, 2, 3), 1e10, True),
        # Folding uses the link in one direction at a time, and an all-reduce in both.
        ((0, 0, 0, 0, 1), (0, 1, 2, 3), 1e8, False),
        # Six arrays would pass through the GPU host's link, where a ring puts two.
        ((0, 0, 1, 2, 3, 4, 5, 6), (0, 1), 1e10, False),
    ],
)
def test_gpus_fold_unless_a_link_would_be_the_bottleneck(nodes, gpus, bytes_per_s, folds):
    history = LinkHistory()
    history.add({(0, other): Link(20e-6, bytes_per_s) for other in set(nodes) - {0}})
    assert is_folding_cheaper(Planner(nodes, history), LARGE, gpus) == folds


def test_shares_are_whole_elements():
    pattern = Pattern(Kind.ALL_REDUCE, (7 * 4,), np.dtype("f4"))
    assert gpu_shares(pattern, (0, 2, 3), 5) == (12, 0, 8, 8, 0)
