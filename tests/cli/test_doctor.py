"""`actorcomm doctor`, on this machine and on stand-ins for what it lacks."""

import ctypes
import importlib.metadata
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from actorcomm import ActorcommError
from actorcomm.cli.commands import app
from actorcomm.cli.doctor import gpu, host, isolation, link
from actorcomm.cli.doctor.driver import check_driver
from actorcomm.cluster.secret import secret_path
from tests.absent import ABSENT
from tests.cli import faulty
from tests.jobs import await_mark, mark


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The environment of a machine with two GPUs and a driver for CUDA 13.2."""
    folder = tmp_path_factory.mktemp("driver")
    headers = importlib.metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
        "nvidia/cuda_runtime/include"
    )
    source, target = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, "-o", target, source], check=True)
    settings = {"DRIVER_STATUS": "0", "DRIVER_VERSION": "13020", "SECOND_CAPABILITY": "75"}
    return {"LD_LIBRARY_PATH": str(folder), **settings}


def set_all(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def levels(findings):
    return [(finding.topic, finding.level) for finding in findings]


def test_this_machine_is_well(jobs):
    job = jobs.command("doctor", "--json")
    assert job.exit_code() == 0, job.output
    findings = json.loads(job.output)
    facts = {name: value for each in findings for name, value in each["facts"].items()}
    well = {each["topic"] for each in findings if each["level"] == "ok"}
    assert well >= {"C kernels", "shared memory", "CuPy", "NCCL", "MPI"}
    assert ("Gloo" in well) == ("torch" not in ABSENT)
    assert all(each["remedy"] for each in findings if each["level"] != "ok")
    assert facts["nccl"] == importlib.metadata.version("nvidia-nccl-cu12")
    flags = Path("/proc/cpuinfo").read_text().split()
    widest = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "baseline"
    assert facts["instruction_set"] == widest


def test_a_gpu_without_cupy_is_a_problem(monkeypatch, driver):
    set_all(monkeypatch, driver)
    for package in ("cupy", "torch", "mpi4py"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(host, "examine", list)
    job = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert job.exit_code == 1, job.output
    lines = job.output.splitlines()
    assert all(re.match("(ok|note|problem) ", line) for line in lines)
    [problem] = [line for line in lines if line.startswith("problem")]
    assert re.search(r"CuPy +it is not installed.*pip install '\.\[cuda12\]'", problem)
    assert "it supports CUDA 13.2, and shows 2 GPUs" in job.output
    assert r"cuda:1 is Card \x1b[2J11, with 88.0 GiB and compute capability 7.5" in job.output
    assert re.search(r"note +MPI +mpi4py is not installed.*\[mpi\]", job.output)


@pytest.mark.parametrize(
    ("settings", "level", "text"),
    [
        ({}, "ok", "the extra cuda13 fits"),
        ({"SECOND_CAPABILITY": "70"}, "ok", "the extra cuda12 fits"),
        ({"DRIVER_VERSION": "11080"}, "problem", "it supports CUDA 11.8"),
        ({"DRIVER_STATUS": "100", "CUDA_VISIBLE_DEVICES": ""}, "note", "VISIBLE_DEVICES is ''"),
    ],
)
def test_the_drivers_answers(monkeypatch, driver, settings, level, text):
    set_all(monkeypatch, driver | settings)
    library = ctypes.CDLL(f"{driver['LD_LIBRARY_PATH']}/libcuda.so.1")
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": library}.get)
    first = next(check_driver())
    assert first.level == level
    assert text in first.text
    monkeypatch.setenv("DRIVER_STATUS", "803")
    with pytest.raises(ActorcommError, match="cuInit failed with error 803: out of order"):
        next(check_driver())


def test_the_advice_never_adds_a_second_wheel():
    old, new = "cupy-cuda12x", "cupy-cuda13x"
    cases = [
        ([], 13, r"run `pip install '.\[cuda13\]"),
        ([old], 13, r"run `pip install '.\[cuda12\]"),
        ([new], 12, rf"run `pip uninstall {new}`, then .*\[cuda12\]"),
        ([old, new], 13, rf"run `pip uninstall {old} {new}`, then .*\[cuda13\]"),
    ]
    for wheels, newest_cuda, advice in cases:
        assert re.match(advice, gpu.advise_install(wheels, newest_cuda))


def test_a_second_wheel_is_found(tmp_path, monkeypatch):
    (folder := tmp_path / "cupy_cuda13x-14.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: cupy-cuda13x\nVersion: 14.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert gpu.find_cupy_wheels() == ["cupy-cuda12x", "cupy-cuda13x"]


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("crash", "killed by SIGKILL; its output ends: last words"),
        ("error", "ZeroDivisionError"),
        ("hang", "hung"),
    ],
)
def test_a_check_that_ends_badly_is_a_finding(monkeypatch, ending, text):
    if ending == "hang":
        monkeypatch.setattr(isolation, "DEADLINE_S", 0.5)
    *before, last = isolation.isolate("topic", "remedy", faulty.check, ending)
    assert (last.level, last.topic, last.remedy) == ("problem", "topic", "remedy")
    assert text in last.text
    assert ending == "hang" or levels(before) == [("first", "ok")]


def test_a_new_secret_and_one_that_others_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    findings = [host.check_secret(), host.check_secret()]
    secret_path().chmod(0o644)
    findings.append(host.check_secret())
    assert [finding.level for finding in findings] == ["note", "ok", "problem"]
    assert findings[-1].remedy == "chmod 600 it"
    assert secret_path().read_text().strip() not in repr(findings)


def wait_then_count(comm):
    mark(f"ready-{comm.rank}")
    await_mark("go")
    return comm.all_reduce(1).wait()


def test_the_links_to_a_running_job(jobs, monkeypatch):
    job = jobs.start(wait_then_count, [1])
    member = job.join(0, "--listen", "127.0.0.1:0")
    job.node.await_output(r"node 1 .* joined.*\n")
    await_mark(job.folder / "ready-0")
    output, port = job.output, int(job.address.rpartition(":")[2])
    well = [("port", "ok"), ("node", "ok"), ("round trip", "ok")]

    findings = list(link.examine(link.Address("localhost", port)))
    assert levels(findings) == [("name", "ok"), *well, ("payload port", "ok")]
    assert findings[3].facts["seconds"] > 0
    others = list(link.check_node("127.0.0.1", member.port))
    assert levels(others) == [*well, ("node", "note"), ("payload port", "ok")]
    assert others[-1].facts["port"] != findings[-1].facts["port"]
    assert job.output == output

    with monkeypatch.context() as patch:
        patch.setattr("actorcomm.cluster.search.PROTOCOL_VERSION", 0)
        assert "speaks version 0" in list(link.check_node("127.0.0.1", port))[-1].text
    monkeypatch.setenv("ACTORCOMM_SECRET", os.urandom(8).hex())
    findings = list(link.check_node("127.0.0.1", port))
    assert levels(findings) == [("port", "ok"), ("node", "problem")]
    assert "another secret" in findings[-1].text
    mark(job.folder / "go")
    assert job.results() == {0: 1}


def test_a_closed_port_and_a_closed_payload_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [finding] = link.check_node(*closed.getsockname())
        payloads = link.check_payloads(link.Address(*closed.getsockname()))
    assert levels([finding, payloads]) == [("port", "problem"), ("payload port", "problem")]
    assert "Connection refused" in finding.text
    assert "--ports" in payloads.remedy
