"""The benchmark beside bare NCCL, and the doctor's checks of GPUs. No test asserts a speed."""

import json
import re
import sys

import pytest
from typer.testing import CliRunner

import actorcomm as ac
from actorcomm.cli.bench import report
from actorcomm.cli.bench.collectives import COLLECTIVES, Seat
from actorcomm.cli.bench.figures import Row
from actorcomm.cli.bench.libraries.ours import nccl_loop
from actorcomm.cli.bench.work import Work
from actorcomm.cli.commands import app
from actorcomm.cli.doctor import gpu
from actorcomm.cli.doctor.findings import fact
from actorcomm.cli.gpus import describe_sharing, take_gpu

BENCH = ["bench", "all-reduce", "--device", "cuda", "--rounds", "1"]


def test_all_reduce_beside_bare_nccl(jobs, gpus):
    job = jobs.command(*BENCH, "--sizes", "64K", "--json", environment=gpus(2))
    assert job.exit_code() == 0, job.output
    rows = json.loads(job.output)["rows"]
    assert [row["library"] for row in rows] == ["actorcomm", "NCCL"] * 2
    assert [row["in_place"] for row in rows] == [True, True, False, False]
    for ours, bare in zip(rows[::2], rows[1::2], strict=True):
        assert bare["our_speedup"] == pytest.approx(bare["seconds"] / ours["seconds"])


def test_ranks_share_one_gpu_and_the_table_says_so(jobs, gpus):
    one = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_MULTI_RANK_GPU_ENABLE": "0"}
    job = jobs.command(*BENCH, "--sizes", "8", environment=gpus(1) | one)
    assert job.exit_code() == 0, job.output
    assert "all-reduce, in place: 2 ranks on 1 GPU, NCCL" in job.output
    assert re.search(r"NCCL .* \d+\.\d\dx", job.output)
    assert "2 ranks share 1 GPU, so each got its own NCCL_HOSTID" in job.output


@pytest.mark.parametrize(
    ("count", "enable", "disguised"), [(2, "1", False), (2, "0", True), (3, "0", False)]
)
def test_ranks_are_disguised_only_where_nccl_would_refuse(monkeypatch, count, enable, disguised):
    environment = {"ACTORCOMM_RANK": "2", "NCCL_MULTI_RANK_GPU_ENABLE": enable}
    monkeypatch.setattr("os.environ", environment)
    assert take_gpu(3, count) == 2 % count
    assert ("NCCL_HOSTID" in environment) == disguised
    assert ("NCCL_HOSTID" in (describe_sharing(3, count) or "")) == disguised


def test_there_is_no_figure_without_nccl():
    work = Work(COLLECTIVES["all-reduce"], Seat(0, 1, 8), in_place=False)
    with ac.connect(device="cpu") as comm, pytest.raises(ac.ActorcommError, match="not over NCCL"):
        nccl_loop(comm, work, None)(1)


def test_the_target_is_held_against_the_worst_large_size(capsys):
    rows = [
        Row("all-reduce", mib << 20, True, "NCCL", 1, 1, 1, speed, None, None, None, None)
        for mib, speed in ((1, 0.3), (25, 0.8), (128, 0.95))
    ]
    report.print_table(rows, "")
    assert "0.80x the speed of NCCL: the lowest from 25 MiB up" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("broadcast", "times only the all-reduce"),
        ("all-reduce --algorithms all", "drop --algorithms"),
        ("all-reduce --transport tcp", "drop --transport"),
        ("all-reduce --nodes 2", "drop --nodes"),
        ("all-reduce -n1", "needs 2 ranks"),
        ("all-reduce", "need CuPy, and it is not installed"),
    ],
)
def test_what_cannot_be_timed_is_refused(monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ac.ActorcommError, match=message):
        CliRunner().invoke(app, ["bench", *line.split(), "--device=cuda"], catch_exceptions=False)


def test_no_gpu_is_one_line(jobs, gpus):
    job = jobs.command(*BENCH, environment=gpus(1) | {"CUDA_VISIBLE_DEVICES": ""})
    assert job.exit_code() == 2
    assert re.fullmatch("actorcomm: --device cuda needs a GPU, .*\n", job.output)


def test_the_doctor_tries_each_gpu_and_nccl(monkeypatch, gpus):
    for name, value in gpus(2).items():
        monkeypatch.setenv(name, value)
    findings = list(gpu.examine())
    said = "\n".join(map(str, findings))
    assert "problem" not in [finding.level for finding in findings], said
    assert said.count("our kernels compile") == fact(findings, "gpus", None), said
    assert re.search(r"ok +NCCL +an all-reduce on \d+ ranks .* is right", said), said
