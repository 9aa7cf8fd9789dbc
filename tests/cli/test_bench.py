"""The benchmarks run, and their figures fit together. No test asserts a speed."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import actorcomm as ac
from actorcomm.cli.bench import turns
from actorcomm.cli.bench.collective_rank import measure
from actorcomm.cli.bench.collectives import COLLECTIVES, Seat
from actorcomm.cli.bench.lineup import choose_peers
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.sizes import parse_size
from actorcomm.cli.bench.work import Work
from actorcomm.cli.commands import app
from tests.cli.plotted import texts_in
from tests.jobs import ROOT


@pytest.fixture
def bench(monkeypatch):
    """Runs a command in this process, with the shortest turns."""
    monkeypatch.setattr(turns, "TURN_S", 0)

    def run(line):
        result = CliRunner().invoke(app, ["bench", *line.split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_every_collective_beside_both_peers(bench):
    pytest.importorskip("torch")
    figures = json.loads(bench("collectives -n3 --sizes 8,96K --rounds 1 --json"))
    rows = figures["rows"]
    assert [row["library"] for row in rows] == ["actorcomm", "MPICH", "Gloo"] * 23
    assert {row["collective"] for row in rows} == set(COLLECTIVES)
    assert {row["nbytes"] for row in rows if row["collective"] == "scatter"} == {12, 96 << 10}
    factors = {"all-reduce": 4 / 3, "reduce": 1, "broadcast": 1, "send-recv": 1}
    for number, row in enumerate(rows):
        rate, ours = row["algorithm_gb_s"], rows[number - number % 3]
        assert rate * row["seconds"] * 1e9 == pytest.approx(row["nbytes"])
        assert row["bus_gb_s"] == pytest.approx(rate * factors.get(row["collective"], 2 / 3))
        if row is not ours:
            assert row["our_speedup"] == pytest.approx(row["seconds"] / ours["seconds"])
    large = [row["our_speedup"] for row in rows if row["nbytes"] > 12 and row["our_speedup"]]
    assert [mean["our_speedup"] for mean in figures["means"]] == pytest.approx(large)


def test_our_backend_takes_the_calls_that_gloo_does(bench):
    line = "all-reduce -n1 --api torch --sizes 96K --rounds 1 --peers none --json"
    rows = json.loads(bench(line))["rows"]
    assert [row["library"] for row in rows] == ["actorcomm backend"] * 2


def test_the_table_says_when_mpi_has_another_medium(bench, tmp_path):
    plot = tmp_path / "plot.svg"
    table = bench(f"broadcast --nodes 2 -n3 --sizes 8,64K --rounds 1 --peers mpi --plot {plot}")
    assert {"MPICH (shared memory)", "8 B", "64 KiB"} <= {*texts_in(plot)}
    assert "broadcast: 3 ranks on 2 nodes, shared memory and TCP" in table
    assert "the speed of MPICH (shared memory): geometric mean from 64 KiB up" in table


def test_mpi_is_no_peer_over_tcp_unless_asked():
    pytest.importorskip("torch")
    assert choose_peers(None, Placement.on_loopback(2, 1, "tcp")) == ["gloo"]
    assert choose_peers(None, Placement.on_loopback(2, 2, "auto")) == ["gloo"]


def test_auto_beside_the_fixed_algorithms(bench, tmp_path):
    line = "all-gather --transport tcp --algorithms all --sizes 64K --rounds 1 --json"
    auto, *fixed = json.loads(bench(f"{line} --plot {tmp_path}/plot.svg"))["rows"]
    assert {"auto", "ring", "64 KiB"} <= {*texts_in(tmp_path / "plot.svg")}
    assert [row["algorithm"] for row in fixed] == list(COLLECTIVES["all-gather"].algorithms)
    assert auto["ran_most"] in COLLECTIVES["all-gather"].algorithms
    best = min(row["seconds"] for row in fixed)
    assert auto["auto_over_best_fixed"] == pytest.approx(auto["seconds"] / best)


@pytest.mark.usefixtures("network")
def test_the_share_of_a_shaped_line():
    flags = "--rate 0.5 --only broadcast --sizes 64K --rounds 1 --peers none --json"
    command = [sys.executable, "-m", "benchmarks.shaped", *flags.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [row] = json.loads(done.stdout)["rows"]
    assert row["line_rate_share"] == pytest.approx(65536 * 8 / row["seconds"] / 0.5e9)


def test_the_fewest_bytes_through_a_hosts_link():
    expected = {"all-reduce": 18, "broadcast": 12, "all-gather": 9, "all-to-all": 18}
    for name, nbytes in expected.items():
        assert COLLECTIVES[name].link_bytes(12, hosts=4, ranks_per_host=2) == nbytes


@pytest.mark.parametrize("in_place", [True, False])
def test_a_wrong_sum_is_noticed(in_place):
    work = Work(COLLECTIVES["all-reduce"], Seat(1, 2, 8), in_place)
    assert not measure(work, lambda _: np.multiply(work.x, 2, out=work.out), lambda: None, 1)[1]


def test_misplaced_missing_and_stale_parts_are_noticed():
    first, second = (Work(COLLECTIVES["all-to-all"], Seat(rank, 2, 2), False) for rank in (0, 1))
    first.refill()
    second.refill()
    right = [first.x[:1].copy(), second.x[:1].copy()]
    assert first.is_right(right)
    for wrong in (right[::-1], right[:1], first.x, None):
        assert not first.is_right(wrong)
    first.refill()
    assert not first.is_right(right)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("collectives --only allreduce", "each collective must be one of all-reduce"),
        ("barrier --algorithms all", "no choice of algorithm in barrier"),
        ("broadcast --algorithms torus", "each algorithm must be one of"),
        ("broadcast --algorithms auto", "auto needs a rival"),
        ("reduce --api horovod", "--api must be one of own, torch"),
        ("reduce --api torch --algorithms all", "--api torch goes with neither"),
        ("reduce --peers nccl", "each peer must be one of"),
        ("reduce --transport udp", "--transport must be one of"),
        ("reduce --nodes 3", "3 nodes need at least 3 ranks"),
        ("recovery --nodes 2 --transport shm", "cannot join several nodes"),
        ("recovery --nodes 2 --faults killed-node", "killed-node needs 3 nodes"),
        ("recovery --faults fire", "each fault must be one of"),
        ("recovery -n4 --peers torchrun", "of one rank each"),
        ("send-recv -n1", "needs 2 ranks"),
    ],
)
def test_bad_options_are_refused(bench, line, message):
    with pytest.raises(ac.InvalidArgument, match=message):
        bench(line)


def test_sizes_as_people_write_them():
    texts = ["8", "8B", "64k", "64 KiB", "1.5MB", " 1g"]
    assert [parse_size(text) for text in texts] == [8, 8, 65536, 65536, 3 << 19, 1 << 30]
    for text in ["", "0", "7", "-8", "1 TiB", "big"]:
        with pytest.raises(ac.InvalidArgument, match="a size must be"):
            parse_size(text)
