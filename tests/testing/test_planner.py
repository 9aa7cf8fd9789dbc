"""The planner, against links whose costs are known."""

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.testing import Link, Network, SetLink, inject, now, simulate, sleep

FIXED = ["ring", "tree", "butterfly", "hierarchical", "torus", "linear"]
GIGABIT, SLOW = Link(100e-6, 125e6), Link(100e-6, 10e6)
CLUSTERS = {
    "one node": ([4], Network()),
    "two nodes": ([3, 3], Network(between=GIGABIT)),
    "uneven": ([3, 1, 2], Network()),
    "far apart": ([1] * 5, Network(between=Link(5e-3, 125e6))),
}


def align(comm):
    """Go on at the same moment as all others, which a barrier does not give."""
    sleep(comm.all_reduce(now(), "max", algorithm="tree").wait() + 0.5 - now())


def timed(comm, x, algorithm="auto", calls=1):
    """The seconds and the algorithm of each call."""
    runs = []
    for _ in range(calls):
        align(comm)
        began, operation = now(), comm.all_reduce(x, algorithm=algorithm)
        operation.wait()
        runs.append((now() - began, operation.algorithm))
    return runs


def slowest(result, key):
    """For each call, the longest time on any rank. All must have run the same algorithm."""
    calls = list(zip(*(value[key] for value in result.values.values()), strict=True))
    assert all(len({algorithm for _, algorithm in call}) == 1 for call in calls)
    return [max(seconds for seconds, _ in call) for call in calls]


@pytest.mark.parametrize("nbytes", [64, 64 << 10, 1 << 20])
@pytest.mark.parametrize("cluster", CLUSTERS)
def test_auto_comes_close_to_the_best_algorithm(cluster, nbytes):
    def main(comm):
        x = np.ones(nbytes // 4, np.float32)
        comm.plan({}).wait()  # It surveys the links now, which would otherwise restart the trials.
        runs = {"auto": timed(comm, x, calls=21)}
        runs |= {name: timed(comm, x, name) for name in FIXED}
        align(comm)
        return runs

    nodes, network = CLUSTERS[cluster]
    result = simulate(main, nodes, network=network)
    best = min(slowest(result, name)[-1] for name in FIXED)
    assert np.median(slowest(result, "auto")[-3:]) <= 1.1 * best


@pytest.mark.parametrize(("nodes", "pair"), [(4, (0, 1)), (5, (0, 4)), (5, (2, 3))])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_the_ring_comes_to_avoid_a_slow_pair(nodes, pair, from_the_start):
    def main(comm):
        x = np.ones(1 << 16, np.float32)
        runs = {"even": timed(comm, x, "ring")}
        if not from_the_start:
            timed(comm, x, calls=25)
        inject(SetLink(pair, SLOW))
        runs["naive"] = timed(comm, x, "ring")
        runs["auto"] = timed(comm, x, calls=65)
        runs["mended"] = timed(comm, x, "ring")
        align(comm)
        return runs

    result = simulate(main, [1] * nodes, network=Network(between=GIGABIT))
    [even], [naive], [mended] = (slowest(result, key) for key in ("even", "naive", "mended"))
    assert naive > 5 * even
    assert mended <= 1.05 * even
    assert np.median(slowest(result, "auto")[-5:]) <= 1.1 * even


@pytest.mark.parametrize("nbytes", [64, 64 << 10, 4 << 20])
@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_plan_predicts_its_time(cluster, nbytes):
    def main(comm):
        x = np.ones(nbytes // 4, np.float32)
        calls = {"sum": ac.Call("all_reduce", x), "rows": ac.Call("all_gather", x[::4])}
        plan = comm.plan(calls).wait()
        align(comm)
        began = now()
        plan.run().wait()
        taken = now() - began
        align(comm)
        return plan.seconds, taken

    nodes, network = CLUSTERS[cluster]
    predicted, taken = zip(*simulate(main, nodes, network=network).values.values(), strict=True)
    assert len(set(predicted)) == 1
    assert predicted[0] == pytest.approx(max(taken), rel=0.25, abs=50e-6)


@pytest.mark.parametrize("link", [GIGABIT, Link(5e-3, 125e6), Link(20e-6, 1e10)])
def test_a_survey_finds_the_costs_of_the_links(link):
    result = simulate(lambda comm: comm.plan({}), [1, 1, 1], network=Network(between=link))
    measured = result.values[0].links
    assert set(measured) == {(0, 1), (0, 2), (1, 2)}
    assert all(each == pytest.approx(link, rel=0.15) for each in measured.values())


def test_no_call_waits_for_a_whole_survey():
    def main(comm):
        runs = {"auto": timed(comm, np.ones(1 << 16, np.float32), calls=12)}
        align(comm)
        return runs

    times = slowest(simulate(main, [1] * 5, network=Network(between=GIGABIT)), "auto")
    delays = [seconds - min(times) for seconds in times]
    assert 0 < max(delays) < sum(delays) / 3
