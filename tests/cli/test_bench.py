"""The benchmarks run, and their figures fit together. No test asserts a speed."""

import json

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.cli.bench.all_reduce_rank import Library, measure
from actorcomm.cli.bench.sizes import parse_size


def test_all_reduce_beside_both_peers(jobs):
    job = jobs.command("bench", "all-reduce", "--sizes", "8,64K", "--rounds", 1, "--json")
    assert job.exit_code() == 0, job.output
    rows = json.loads(job.output)
    assert [row["library"] for row in rows] == ["actorcomm", "MPICH", "Gloo"] * 4
    assert [row["nbytes"] for row in rows] == [8] * 6 + [65536] * 6
    for number, row in enumerate(rows):
        assert row["algorithm_gb_s"] * row["seconds"] * 1e9 == pytest.approx(row["nbytes"])
        ours = rows[number - number % 3]
        assert row["our_speedup"] == pytest.approx(row["seconds"] / ours["seconds"])


def test_the_table_shows_bus_bandwidth(jobs):
    job = jobs.command("bench", "all-reduce", "-n3", "--sizes=1MiB", "--rounds=1", "--peers=none")
    assert job.exit_code() == 0, job.output
    rows = [line.split() for line in job.output.splitlines() if "1 MiB" in line]
    assert len(rows) == 2
    for *_, algorithm, bus in rows:
        assert float(bus) == pytest.approx(float(algorithm) * 4 / 3, abs=0.002)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_wrong_sum_is_noticed(in_place):
    def doubles(x, out, times):
        np.multiply(x, 2, out=out)

    pattern, x = np.arange(8.0), np.empty(8)
    arrays = [pattern, x, x if in_place else np.empty(8)]
    assert not measure(Library("wrong", 1, lambda: None, doubles), 2, arrays, times=1)[1]


def test_recovery_reports_a_stall_for_each_kill(jobs):
    job = jobs.command("bench", "recovery", "-n", 3, "--kills", 2, "--json")
    assert job.exit_code() == 0, job.output
    stalls = json.loads(job.output)
    assert len(stalls) == 2
    assert min(stalls) > 0


def test_sizes_as_people_write_them():
    texts = ["8", "8B", "64k", "64 KiB", "1.5MB", " 1g"]
    assert [parse_size(text) for text in texts] == [8, 8, 65536, 65536, 3 << 19, 1 << 30]
    for text in ["", "0", "7", "-8", "1 TiB", "big"]:
        with pytest.raises(ac.InvalidArgument, match="a size must be"):
            parse_size(text)
