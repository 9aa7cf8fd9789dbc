"""Joining and leaving, and what a rank costs."""

import asyncio
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.rank.section import RANK_DEFAULTS
from actorcomm.transports.memory import MemoryFile
from tests.jobs import until


def reconnecting():
    process, totals, counts = psutil.Process(), [], []
    for turn in range(50):
        with ac.connect() as comm:
            totals.append(comm.all_reduce(turn + comm.rank).wait())
        until(lambda: threading.active_count() == 1)
        counts.append(process.num_fds())
    return totals, counts[-1] - counts[1]


def test_fifty_rounds_of_connect_and_close_leak_nothing(jobs):
    job = jobs.start(reconnecting, 3)
    assert job.results() == dict.fromkeys(range(3), ([3 * turn + 3 for turn in range(50)], 0))
    assert job.output == ""


def is_cancelled_while_it_joins():
    async def enter():
        async with ac.connect():
            await asyncio.sleep(300)

    async def main():
        for pause in (0, 0.001, 0.003, 0.01):
            task = asyncio.create_task(enter())
            await asyncio.sleep(pause)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        async with ac.connect() as comm:
            return await comm.all_reduce(1)

    return ac.run(main())


def test_a_cancelled_connect_leaves_the_rank_free_to_connect_again(jobs):
    assert jobs.run(is_cancelled_while_it_joins, 2) == {0: 2, 1: 2}


def never_closes():
    comm = ac.connect().__enter__()
    return comm.all_reduce(np.ones(400_000)).wait()[-1]


def test_a_script_may_end_without_closing(jobs):
    job = jobs.start(never_closes, 3)
    assert job.results() == {0: 3, 1: 3, 2: 3}
    assert job.output == ""


def connects_twice(comm):
    with pytest.raises(ac.Disconnected, match="already connected"), ac.connect():
        pass
    return comm.all_reduce(1).wait()


def test_a_second_connection_is_refused_and_harms_nothing(jobs):
    assert jobs.run(connects_twice, 2) == {0: 2, 1: 2}


def mixed_policies():
    try:
        with ac.connect(on_failure=["raise", "shrink"][int(os.environ["ACTORCOMM_RANK"])]):
            return "joined"
    except ac.Disconnected as error:
        return str(error)


def test_ranks_must_agree_on_what_a_failure_does(jobs):
    joined, refused = sorted(jobs.run(mixed_policies, 2).values())
    assert joined == "joined"
    assert "on_failure is" in refused


def forking(comm):
    def child():
        with pytest.raises(ac.Disconnected, match="forked child"):
            comm.barrier().wait()

    buffer = comm.shared_empty(400_000)
    for _ in range(10):
        workers = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
        for worker in workers:
            worker.start()
        buffer[:] = 1
        assert (comm.all_reduce(buffer).wait() == 2).all()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
    if os.fork() == 0:
        sys.exit(0)  # through the parent's `with` block and its exit handlers
    assert os.wait()[1] == 0
    return comm.all_reduce(buffer).wait()[0]


def test_forked_children_leave_the_parents_links_alone(jobs):
    job = jobs.start(forking, 2)
    assert job.results() == {0: 2, 1: 2}


def out_of_memory(comm):
    def no_space(*arguments):
        raise OSError(28, "No space left on device")

    comm.barrier().wait()
    if comm.rank == 1:
        os.posix_fallocate = no_space
        with pytest.raises(ac.Disconnected, match="cannot allocate"):
            comm.all_reduce(np.ones(1_000_000)).wait()
        return None
    with pytest.raises(ac.MembershipChanged, match=r"rank 1 failed .* cannot allocate"):
        comm.all_reduce(np.ones(1_000_000)).wait()
    return comm.sync().wait()


def test_a_rank_that_cannot_go_on_leaves_so_that_no_peer_waits(jobs):
    assert len(jobs.run(out_of_memory, 2)) == 2


def no_memory_for_the_next_view(comm):
    def refuse(*arguments):
        raise OSError(24, "Too many open files")

    comm.barrier().wait()
    if comm.rank == 1:
        os.memfd_create = refuse
    comm.barrier().wait()
    if comm.rank == 2:
        return None
    try:
        comm.sync().wait()
    except ac.Disconnected as error:
        return str(error)
    return comm.members


def test_a_rank_that_cannot_install_a_view_leaves_too(jobs):
    results = jobs.run(no_memory_for_the_next_view, 3)
    assert results[0] == (0,)
    assert "Too many open files" in results[1]


def memory_in_use(comm, nbytes):
    def held():
        """Without libraries, of which a rank's share grows whenever another process ends."""
        rollup = Path("/proc/self/smaps_rollup").read_text()
        anonymous, shared = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", rollup)
        return (int(anonymous) + int(shared)) << 10

    x, out = np.ones(nbytes // 4, np.float32), np.ones(nbytes // 4, np.float32)
    comm.barrier().wait()
    before = held()
    for target in (x, out) * 3:
        comm.all_reduce(x, out=target).wait()
    comm.barrier().wait()
    return comm.all_reduce(held() - before).wait()


def test_extra_memory_is_one_copy_per_host_and_a_window_per_rank(jobs):
    nbytes = 64 << 20
    assert jobs.run(memory_in_use, 3, nbytes)[0] < nbytes + 3 * (4 << 20)


def freed_buffers(comm):
    files = []
    for _ in range(200):
        buffer = comm.shared_empty(300_000)
        buffer[:] = 1
        assert comm.all_reduce(buffer, out=buffer).wait()[-1] == 2
        files.append(MemoryFile(os.dup(buffer.base.file.fd)))
    comm.barrier().wait()
    comm.broadcast(None, 0).wait()
    in_use = sum(os.fstat(file.fd).st_blocks > 0 for file in files)
    return in_use, psutil.Process(os.getppid()).num_fds() < 100


def test_a_shared_buffer_is_freed_although_peers_have_mapped_it(jobs):
    assert jobs.run(freed_buffers, 2) == {0: (1, True), 1: (1, True)}


def wake_ups(comm):
    def count():
        threads = psutil.Process().threads()
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    comm.barrier().wait()
    if comm.rank == 0:
        comm.barrier().wait()  # Waiting for a peer is idle too.
    before, cpu_before = count(), time.process_time()
    operation = comm.barrier()
    time.sleep(2)
    used = count() - before, time.process_time() - cpu_before
    operation.wait()
    if comm.rank == 1:
        comm.barrier().wait()
    return used


def test_an_idle_rank_neither_polls_nor_spins(jobs):
    for wake_up_count, cpu_seconds in jobs.run(wake_ups, 2).values():
        assert wake_up_count < 200
        assert cpu_seconds < 0.5


def test_after_leaving_operations_raise():
    with ac.connect() as comm:
        trainer = ac.ArrayTrainer(comm, {"w": np.ones(1)}, ac.optim.SGD(), global_batch=1)
    for late_call in (comm.barrier().wait, lambda: next(trainer.steps(1))):
        with pytest.raises(ac.Disconnected, match="left the job"):
            late_call()


def test_connect_without_with_says_what_to_write():
    with pytest.raises(AttributeError, match=r"'rank'.*`with ac.connect\(\) as comm:`"):
        ac.connect().rank  # noqa: B018


def test_an_error_inside_a_library_is_placed_in_the_users_code():
    with pytest.raises(ValueError, match="same shape"), ac.connect() as comm:
        np.stack([np.ones(1), np.ones(2)])
    with pytest.raises(ac.Disconnected, match=r"same shape \(test_connect.py:\d+\)"):
        comm.barrier().wait()


def test_a_rank_leaves_when_its_supervisor_gives_up(monkeypatch):
    monkeypatch.setitem(RANK_DEFAULTS, "max_restarts", 0)
    with ac.connect() as comm:
        comm.tree["communicator"].kill()  # It takes effect a moment later.
        with pytest.raises(ac.Disconnected, match="SupervisorGaveUp"):
            until(lambda: comm.broadcast(False, 0).wait(), "the rank to leave")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"on_failure": "ignore"}, "one of raise, shrink"),
        ({"transport": "udp"}, "one of auto, shm"),
        ({"failure_timeout": 0}, "failure_timeout must be a number, 0.1 or more"),
        ({"op_timeout": "5"}, "op_timeout must be a number"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises(ac.InvalidArgument, match=text):
        ac.connect(**options)


def test_another_launchers_ranks_do_not_silently_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ac.Disconnected, match="actorcomm run -n N"), ac.connect():
        pass


def test_importing_loads_no_extras_and_starts_no_thread():
    code = "from actorcomm import *; import sys, threading"
    code += "; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert threads == "1"
    assert not {"typer", "rich", "torch", "mpi4py", "sklearn"} & set(modules)


def test_a_node_starts_without_the_array_libraries(tmp_path):
    (script := tmp_path / "nothing.py").touch()
    command = [sys.executable, "-X", "importtime", "-m", "actorcomm", "run", script]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "zmq" in imports
    assert "numpy" not in imports


@pytest.mark.parametrize("name", ac.__all__)
def test_each_public_name_is_listed_and_is_itself(name):
    assert name in dir(ac)
    assert name == "Reason" or getattr(ac, name).__name__ in (name, f"actorcomm.{name}")
