"""`actorcomm bench recovery` runs, and its check finds a wrong sum."""

import json

import numpy as np
import pytest

from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.recovery import lineup
from actorcomm.cli.bench.recovery.work import COMMIT, COMMITS, Brief, Work
from actorcomm.errors import InvalidArgument
from tests.cli.plotted import texts_in


def test_each_fault_gets_a_stall_and_a_target(jobs, tmp_path):
    faults = "--faults=killed-rank,vanished-first-host"
    options = ["--peers=none", "--rounds=1", "--timeout=2", "--size=8", "--json"]
    job = jobs.command("bench", "recovery", faults, *options, "--plot", tmp_path / "plot.svg")
    assert job.exit_code() == 0, job.output
    killed, vanished = json.loads(job.output)
    assert (killed["target_s"], vanished["target_s"]) == (0.1, 2.5)
    assert killed["stalls_s"]["actorcomm"][0] > 0
    assert vanished["stalls_s"]["actorcomm"][0] > 1  # Nothing but the timeout can have ended it.
    assert {"vanished-first-host", "target"} <= {*texts_in(tmp_path / "plot.svg")}


def test_a_commit_says_who_took_part_and_whether_the_sum_is_right(tmp_path):
    (tmp_path / COMMITS).touch()
    first, _, last = (Work(Brief(str(tmp_path), 8192, 3, 1, 0), seat) for seat in range(3))
    for last_step in (5, 4):
        first.fill(5)[:] += last.fill(last_step)
        first.commit(5)
    commits = np.fromfile(tmp_path / COMMITS, COMMIT)
    assert commits[["contributors", "is_right"]].tolist() == [(2, True), (2, False)]


def test_a_peer_that_is_not_installed_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(lineup, "find_spec", lambda name: None)
    stage = lineup.Stage(Placement.on_loopback(3, 3, "auto"))
    assert lineup.choose_peers(None, stage) == []
    assert capsys.readouterr().err.count("is not installed") == 2
    with pytest.raises(InvalidArgument, match="torchft is not installed"):
        lineup.choose_peers(["torchft"], stage)
