"""The short soak: each kind of fault once. `make soak` runs the long one."""

import os

import pytest

from tests import namespaces
from tests.soak import faults
from tests.soak.fleet import Plan
from tests.soak.nemesis import soak

JOBS = {
    Plan((1, 1, 1), "shrink", 2.0): [
        (faults.kill_node, faults.kill_rank),
        (faults.freeze_host,),
        (faults.one_way_partition,),
        (faults.drain_node,),
        (faults.drain_rank,),
        (faults.pause_node,),
        (faults.reset_control,),
    ],
    Plan((2, 1, 1), "raise", 2.0): [
        (faults.kill_rank, faults.kill_newcomer),
        (faults.freeze_rank,),
        (faults.freeze_node,),
        (faults.partition, faults.kill_actor),
        (faults.brief_partition,),
        (faults.pause_rank,),
    ],
}


def test_the_short_soak_has_every_kind_of_fault():
    kinds = {kind for episodes in JOBS.values() for episode in episodes for kind in episode}
    assert kinds == {*faults.FIRST, *faults.SECOND}


@pytest.mark.parametrize("plan", JOBS, ids=str)
def test_a_job_under_fire_stays_right_and_leaves_nothing(tmp_path, plan):
    if reason := namespaces.why_unavailable(with_faults=True):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    verdict = soak(tmp_path, plan, JOBS[plan], seed=0)
    assert verdict.complaints == []
    assert verdict.counts.total() == sum(map(len, JOBS[plan]))
