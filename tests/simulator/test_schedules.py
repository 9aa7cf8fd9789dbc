"""Thousands of schedules keep the promises, and between them see everything happen."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from actorcomm.comm.engine import Engine
from tests.simulator import world
from tests.simulator.__main__ import play_all
from tests.simulator.rank import Rank
from tests.simulator.world import CLIMATES, Climate, play

OF_ANY_JOB = ("finished", "Mismatch", "a fault in a recovery")
OF_LOSSES = ("MembershipChanged", "shrunk", "rolled forward", "a replacement", "removed as frozen")
OUTCOMES = {
    "one host": (*OF_LOSSES, "a new rank", "Drained", "Break"),
    "ranks": (*OF_LOSSES, "Severed", "removed as unreachable", "gave up below --min-ranks"),
    "stalls": ("removed as absent", "removed as frozen"),
    "nodes": ("MembershipChanged", "Evicted", "NoQuorum", "outlived the founder"),
    "votes": ("Evicted", "NoQuorum", "member"),
    "arbiter": ("arbitrates", "Evicted", "outlived the founder"),
    "storms": ("NoQuorum", "member"),
    "storms with an arbiter": ("arbitrates", "evicted"),
    "all": (),
}


@pytest.mark.parametrize("climate", CLIMATES, ids=lambda climate: climate.name)
def test_the_promises_hold(request, climate):
    seeds = range(CLIMATES.index(climate), request.config.getoption("schedules"), len(CLIMATES))
    _, seen, failures = play_all(seeds)
    assert not failures, 'replay one with: make simulate ARGS="--replay SEED"'
    expected = (*climate.faults, *OF_ANY_JOB, *OUTCOMES[climate.name])
    assert not [each for each in expected if not seen[each]]


def test_a_rank_on_its_way_out_claims_no_progress_in_a_view_that_it_never_entered(monkeypatch):
    take_leave, claims = Rank._take_leave, []

    def dawdle(rank):
        rank.after(rank.world.lag(0.01), take_leave, rank)

    def trace(now, rank, verb, report):
        if verb == "Report" and report.view != rank.engine.standing.view.number:
            claims.append(report.progress)

    monkeypatch.setattr(Rank, "_take_leave", dawdle)
    for seed in range(0, 30 * len(CLIMATES), len(CLIMATES)):
        play(seed, trace)
    assert set(claims) == {()}


def test_a_rank_that_hangs_between_draining_and_leaving_is_removed(monkeypatch):
    drain = Engine.drain

    def drain_and_hang(engine):
        drain(engine)
        rank = engine.wiring.tell_node.__self__
        rank.world.faults.hold_the_gil(rank)

    faults = ("stay_away", *["drain"] * 20)  # The first makes op_timeout short.
    monkeypatch.setattr(world, "CLIMATES", [Climate("drains", faults, (1, 2), (2,), 3)])
    monkeypatch.setattr(Engine, "drain", drain_and_hang)
    _, seen, failures = play_all(range(30))
    assert not failures
    assert seen["removed as absent"] >= 10


def test_a_seed_gives_one_trace_whatever_the_hash_seed():
    def trace(hash_seed):
        script = "from tests.simulator.__main__ import replay\nfor n in range(14): replay(n, True)"
        return subprocess.run(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert "IS STRUCK" in (first := trace("1"))
    assert first == trace("2")
