"""Jobs of an installation that lacks the C extension, and of a system that is not supported."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import ROOT, await_mark, die, mark, sync_until_size

SIZE = 300_001


@pytest.fixture
def lacking(tmp_path):
    """The environment of a process in which the extension cannot be found."""
    hide = "import sys\nsys.modules['actorcomm.arrays._native'] = None\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}


def row(rank):
    return (np.arange(SIZE) % 100 * (rank + 1)).astype(np.float32)


def train(comm, victim):
    x = np.random.default_rng(0).normal(size=(48, 5)).astype(np.float32)
    params = {"w": np.ones(5, np.float32)}
    options = {"global_batch": 12, "micro_batch": 2, "reproducible": True, "clip_norm": 1.0}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.AdamW(lr=0.1), **options)
    for step in trainer.steps(len(x), epochs=2):
        for indices in step:
            if (comm.rank, step.index, comm.joined_late) == (victim, 3, False):
                die()
            step.add({"w": x[indices].mean(axis=0) * params["w"]}, 1.0)
    return params["w"].tobytes()


def everything():
    with pytest.raises(ac.Unavailable, match=r'transport="shm" needs; install a C compiler'):
        ac.connect(transport="shm")
    warnings.simplefilter("default")
    with ac.connect() as comm:
        comm.sync({}).wait()
        if not comm.joined_late:
            mark(f"synced-{comm.rank}")
            if comm.rank == 1:
                await_mark("synced-0"), await_mark("synced-2"), die()
            with pytest.raises(ac.MembershipChanged):
                comm.all_reduce(row(comm.rank)).wait()
            sync_until_size(comm, {}, 3)
        me, total = comm.rank, row(0) + row(1) + row(2)
        for algorithm in ("auto", "ring", "butterfly"):
            assert np.array_equal(comm.all_reduce(row(me), algorithm=algorithm).wait(), total)
        assert np.array_equal(comm.all_gather(row(me)).wait(), [row(rank) for rank in range(3)])
        with pytest.raises(ac.Mismatch):
            comm.all_reduce(np.zeros(1 + me)).wait()
        sending = comm.send(row(me), (me + 1) % 3)
        assert np.array_equal(comm.recv().wait(), row((me - 1) % 3))
        sending.wait()
        assert np.array_equal(comm.group([me]).all_reduce(row(me)).wait(), row(me))
        rounded = comm.all_reduce(row(me), codec="quantize:bits=8", key="row").wait()
        assert np.abs(rounded - total).max() < total.max() / 100
    return "actorcomm.arrays.fallback.lane" in sys.modules


def test_a_job_works_through_a_kill_and_warns_once(jobs, lacking):
    job = jobs.start(everything, 3, environment=lacking)
    assert job.results() == {0: True, 1: True, 2: True}
    assert job.output.count("RuntimeWarning: actorcomm was installed without its C ext") == 1


def training():
    warnings.filterwarnings("ignore", ".*without its C extension")
    with ac.connect() as comm:
        return train(comm, victim=2)


def test_training_through_a_kill_gives_the_bits_of_the_c_kernels(jobs, lacking):
    job = jobs.start(training, 3, environment=lacking, restarts=1)
    with ac.connect() as comm:
        expected = train(comm, victim=None)
    assert set(job.results().values()) == {expected}


LIKE_MACOS = """
import mmap, os, signal, socket, sys
import numpy, psutil, uvloop, zmq

sys.platform = "darwin"
for module, names in {
    mmap: "MAP_POPULATE",
    os: "eventfd memfd_create pidfd_open pipe2 posix_fallocate sched_getaffinity",
    signal: "SIGRTMAX SIGRTMIN pidfd_send_signal",
    socket: "MSG_CMSG_CLOEXEC MSG_NOSIGNAL SO_PEERCRED",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
import actorcomm as ac

for start in (ac.connect, lambda: ac.spawn(print, 2)):
    try:
        start()
    except ac.Unavailable as error:
        print(error)
"""


def test_a_system_without_linuxs_calls_is_refused_clearly(lacking):
    output = subprocess.check_output([sys.executable, "-c", LIKE_MACOS], env=os.environ | lacking)
    assert output.count(b"jobs run only on Linux, and this is darwin") == 2


def test_a_python_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(ac.Unavailable, match="PYTHON_GIL=1"):
        ac.connect()
