"""The short soak: each kind of fault once. `make soak` runs the long one."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak import faults
from tests.soak.fleet import Plan
from tests.soak.nemesis import soak, why_unavailable

JOBS = {
    Plan((1, 1, 1), "shrink", has_etcd=True): [
        (faults.kill_etcd, faults.kill_node),
        (faults.freeze_etcd,),
        (faults.freeze_node,),
        (faults.freeze_rank,),
        (faults.drain_rank,),
        (faults.pause_node,),
        (faults.reset_control,),
    ],
    Plan((2, 1, 1), "raise"): [
        (faults.blackout,),
        (faults.kill_rank, faults.kill_newcomer),
        (faults.one_way_partition,),
        (faults.partition, faults.kill_actor),
        (faults.brief_partition,),
        (faults.pause_rank,),
        (faults.reset_payloads,),
    ],
}
# Each is close to one of those, and costs the starts of more processes.
VARIANTS = {faults.kill_most_nodes, faults.freeze_host, faults.drain_node}


def test_the_short_soak_has_every_kind_of_fault():
    kinds = {kind for episodes in JOBS.values() for episode in episodes for kind in episode}
    assert kinds | VARIANTS == {*faults.FIRST, *faults.WITH_ETCD, *faults.SECOND}


def test_jobs_under_fire_stay_right_and_leave_nothing(tmp_path):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    def run(plan):
        (folder := tmp_path / plan.on_failure).mkdir()
        return soak(folder, plan, JOBS[plan], seed=0)

    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(run, JOBS))
    assert [verdict.complaints for verdict in verdicts] == [[], []]
    counts = [sum(map(len, episodes)) for episodes in JOBS.values()]
    assert [verdict.counts.total() for verdict in verdicts] == counts
