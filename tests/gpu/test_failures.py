"""Deaths inside NCCL, and an NCCL that does not come back."""

import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.transports import fabric
from tests.comm import bursts, kills
from tests.comm.places import use_gpu
from tests.comm.test_stalls import start_together
from tests.jobs import await_mark, die, mark, sync_until_size, until

SIZES = [8, 1 << 10, 64 << 10, 1 << 20]
SETTINGS = {"nccl": [], "mixed": ["--devices", "0,1,cpu,2"]}
# Only the one that a fault runs into is shortened, since a busy machine might miss the others.
DEADLINES = {
    "abort_hangs": "ABORT_DEADLINE_S",
    "constructor_hangs": "OPEN_DEADLINE_S",
    "link_fails": "FAILURE_GRACE_S",
}


def kill_rounds(comm, rounds, seed):
    use_gpu(comm)
    # A survivor's call may be stuck for good, and this test has many more deaths than a job has.
    fabric.MAX_ABANDONED_THREADS = 1000
    bursts.MOST_CALLS = 12  # The double is slow.
    kills.kill_rounds(comm, rounds, seed)


@pytest.mark.parametrize(
    ("setting", "on_failure"), [("nccl", "raise"), ("nccl", "shrink"), ("mixed", "shrink")]
)
def test_survivors_agree_and_results_are_exact(jobs, gpus, request, setting, on_failure):
    fewest = kills.ALL_KINDS if setting == "nccl" else 0
    rounds = kills.choose_rounds(request.config, setting, on_failure, fewest, SIZES)
    rounds = rounds if setting == "nccl" else rounds[::2]
    options = {"flags": SETTINGS[setting], "environment": gpus(kills.RANKS)}
    kills.play(jobs, request.config, kill_rounds, setting, rounds, on_failure, **options)


def steps(comm, fault):
    """Three ranks count to 4 on their GPUs, and `fault` strikes the first processes in step 1."""
    from cupy.cuda import nccl

    cupy = use_gpu(comm)
    if fault in DEADLINES:
        setattr(fabric, DEADLINES[fault], 1.5)
    fabric.RETURN_PATIENCE_S = 0.1
    state, is_first = {"step": 0, "total": np.zeros(1000)}, not comm.joined_late
    while (state := sync_until_size(comm, state, 3))["step"] < 4:
        if is_first and state["step"] == (0 if "constructor" in fault else 1):
            is_first = False
            FAULTS[fault](comm.rank, nccl)
        x = cupy.ones(1000, "f2")
        try:
            comm.all_reduce(x, out=x).wait()
        except ac.MembershipChanged:
            assert set(x.tolist()) == {1}
            continue
        state = {"step": state["step"] + 1, "total": state["total"] + x.get()}
    assert set(state["total"].tolist()) == {12}
    return comm.joined_late


def die_when(condition):
    threading.Thread(target=lambda: (until(condition), die()), daemon=True).start()


def dies_in_constructor(rank, nccl):
    if rank == 2:
        nccl.faults.constructor_hangs = True
        die_when(lambda: not nccl.faults.constructor_hangs)


def constructor_hangs(rank, nccl):
    nccl.faults.constructor_hangs = rank == 2


def abort_hangs(rank, nccl):
    nccl.faults.abort_hangs = rank == 1
    if rank == 2:
        die()


def dies_while_peers_connect(rank, nccl):
    nccl.faults.group_blocks = True
    if rank == 2:
        die_when(lambda: not nccl.faults.group_blocks)


def link_fails(rank, nccl):
    nccl.faults.async_error = 6 * (rank == 1)


FAULTS = {
    each.__name__: each
    for each in (
        *(dies_in_constructor, constructor_hangs, abort_hangs),
        *(dies_while_peers_connect, link_fails),
    )
}


@pytest.mark.parametrize(
    ("fault", "replaced", "text"),
    [
        ("dies_in_constructor", [2], "rank 2 was killed by SIGKILL"),
        ("dies_while_peers_connect", [2], "rank 2 was killed by SIGKILL"),
        ("abort_hangs", [1, 2], "rank 1 was removed because nccl did not abort in 1.5 s"),
        ("constructor_hangs", None, "was removed because nccl did not connect in 1.5 s"),
        ("link_fails", [1], "nccl failed among ranks (0, 1, 2), though none has died"),
    ],
)
def test_the_job_outlives_it(jobs, doubled, fault, replaced, text):
    job = jobs.start(steps, 3, fault, environment=doubled(3))
    assert job.exit_code() == 0, job.output
    late = [rank for rank, is_late in job.returned().items() if is_late]
    assert len(job.returned()) == 3
    assert len(late) == 1 if replaced is None else late == replaced, job.output
    assert text in job.output


def stuck_in_nccl(comm):
    from cupy.cuda import nccl

    cupy = use_gpu(comm)
    start_together(comm)
    comm.all_reduce(cupy.ones(1)).wait()
    nccl.faults.group_blocks = comm.rank == 1
    with pytest.raises(ac.MembershipChanged, match="op_timeout"):
        comm.all_reduce(cupy.ones(9, "f2")).wait()


def test_a_hang_among_the_living_ends_at_op_timeout(jobs, doubled):
    job = jobs.start(stuck_in_nccl, 2, op_timeout=2, environment=doubled(2))
    assert len(job.results()) == 1
    assert "all_reduce(float16 (9,), sum) has waited 1 s for rank" in job.output


def send_then_sync(comm):
    cupy = use_gpu(comm)
    comm.sync().wait()
    if comm.rank == 1:
        mark("receiver", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
    pid = int(await_mark("receiver"))
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    sending, syncing = comm.send(cupy.ones(100), 1), comm.sync()
    time.sleep(0.1)
    os.kill(pid, signal.SIGKILL)
    syncing.wait()
    with pytest.raises(ac.MembershipChanged):
        sending.wait()
    comm.sync().wait()
    return comm.all_reduce(1).wait()


def test_a_send_to_a_rank_that_a_sync_has_dropped_raises(jobs, gpus):
    assert jobs.run(send_then_sync, 2, on_failure="shrink", environment=gpus(2)) == {0: 1}


def send_before_admission(comm):
    cupy = use_gpu(comm)
    if comm.joined_late:
        operations = [comm.sync({}), comm.send(cupy.full(3, 1), 0, tag=1), comm.send(2, 0, tag=2)]
        return [operation.wait() for operation in operations]
    comm.sync({}).wait()
    if comm.rank == 1:
        die()
    with pytest.raises(ac.MembershipChanged):
        comm.barrier().wait()
    sync_until_size(comm, {}, 2)
    return comm.recv(1, tag=1).wait().tolist(), comm.recv(1, tag=2).wait()


def test_a_newcomers_sends_wait_for_its_sync(jobs, gpus):
    assert jobs.run(send_before_admission, 2, environment=gpus(2))[0] == ([1, 1, 1], 2)


def message_after_leaving(comm):
    """It arrives before the receiver's first call, while that has work queued on freed memory."""
    cupy = use_gpu(comm)
    if comm.rank == 0:
        await_mark("busy")
        comm.send(cupy.arange(5000), 1).wait()
        mark("sender", os.getpid())
        return None
    own = cupy.full(5000, 1) + 1
    mark("busy")
    pid = int(await_mark("sender"))
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    time.sleep(0.1)
    return own.sum().item(), comm.recv(0).wait().sum().item()


def test_a_message_outlives_its_sender(jobs, gpus):
    assert jobs.run(message_after_leaving, 2, environment=gpus(2))[1] == (10_000, 12_497_500)
