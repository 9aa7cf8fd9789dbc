"""Deaths, timeouts, and the ways in which a group begins and ends."""

import datetime
import os
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import actorcomm as ac
from actorcomm.torch.distributed import BackendError, CodecState, codec_hook
from tests.jobs import await_mark, die, mark, until
from tests.torch.distributed.forks import OURS, fork_ranks, world

KILLED = -9


def dies_in_backward(rank, size):
    with world(OURS, rank, size):
        models = [DistributedDataParallel(torch.nn.Linear(600, 600)) for _ in range(2)]
        models[1].register_comm_hook(CodecState("fp16"), codec_hook)
        for model in models * 2:
            model(torch.ones(1, 600)).sum().backward()
        losses = [model(torch.ones(1, 600)).sum() for model in models]
        receiving = dist.irecv(torch.ones(1), tag=5)
        dist.barrier()
        if rank == 1:
            die()
        for loss in losses:
            with pytest.raises(RuntimeError, match="failed: rank 1 "):
                loss.backward()
        with pytest.raises(BackendError, match="failed: rank 1 ") as caught:
            receiving.wait()
        assert caught.value.__cause__.lost == (1,)
        x = torch.arange(3.0)
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match="failed: rank 1 "):
            work.get_future().wait()
        assert isinstance(work.exception(), dist.DistBackendError)
        assert not work.is_success()
        assert x.tolist() == [0, 1, 2]
    with world(OURS, rank // 2, 2):  # The survivors can make a job of their own.
        dist.all_reduce(x)
    assert x.tolist() == [0, 2, 4]


def leaves_early(rank, size):
    """The others' group goes on, and its last message arrives."""
    with world(OURS, rank, size):
        pair, x = dist.new_group([1, 2]), torch.ones(2)
        if rank == 0:
            dist.isend(x * 7, 1)
        else:
            await_mark("left")
            dist.all_reduce(x, group=pair)
            assert x.tolist() == [2, 2]
            if rank == 1:
                dist.recv(x, 0)
                assert x.tolist() == [7, 7]
            dist.barrier(pair)
            with pytest.raises(BackendError, match="failed: rank 0 "):
                dist.barrier()
    mark("left")


def never_destroys(rank, size):
    """Forked children skip atexit, and their exit is still no death."""
    dist.init_process_group(OURS, f"file://{os.getcwd()}/kept.store", rank=rank, world_size=size)
    x = torch.arange(float(1 << 22))
    if rank == 0:
        dist.isend(x, 1)
    else:
        dist.recv(got := torch.empty_like(x), 0)
        assert got.equal(x)
        with pytest.raises(BackendError, match="rank 0 left the job"):
            dist.barrier()


def keeps_waiting(rank, size, how):
    """Rank 1 is late. The one that waits gives up, and nobody is killed."""
    short, x = datetime.timedelta(seconds=0.3), torch.ones(2)
    with world(OURS, rank, size):
        group = dist.new_group(timeout=short)
        waits = {
            "future": lambda: dist.all_reduce(x, group=group, async_op=True).get_future().wait(),
            "recv": lambda: dist.recv(x, 1, group),
            "barrier": lambda: dist.barrier(timeout=short),
        }
        whom = "" if how == "recv" else ", waiting for rank 1"
        dist.barrier()
        if rank == 0:
            began = time.monotonic()
            with pytest.raises(RuntimeError, match=f"timeout of 0.3 s{whom}, so"):
                waits[how]()
            assert time.monotonic() - began >= 0.3
            mark(how)
        else:
            await_mark(how)
            with pytest.raises(BackendError, match=r"rank 0 .* timeout of 0\.3 s"):
                dist.barrier()


def waits_briefly(rank, size):
    """Neither a wait's own timeout, nor a receive that is posted early, harms the group."""
    short, x, letter = datetime.timedelta(seconds=0.1), torch.ones(2), torch.zeros(1)
    with world(OURS, rank, size):
        hasty = dist.new_group(timeout=short)
        if rank == 0:
            receiving = dist.irecv(letter, 1, hasty)
            work = dist.all_reduce(x, async_op=True)
            with pytest.raises(BackendError, match=r"timed out after 0\.4 s"):
                work.wait(4 * short)
            assert not work.is_completed()
            mark("waited")
            until(receiving.is_completed)
            assert work.wait(datetime.timedelta(0))
            assert letter.item() == 5
        else:
            await_mark("waited")
            hasty.set_timeout(600 * short)
            dist.send(letter + 5, 0, hasty)
            dist.all_reduce(x)
        assert x.tolist() == [2, 2]

        if rank == 0:
            work = dist.barrier(async_op=True)
            dist.group.WORLD.abort()
            with pytest.raises(BackendError, match="was aborted"):
                work.wait()
            mark("aborted")
        else:
            await_mark("aborted")
            with pytest.raises(BackendError, match=r"rank 0 .* was aborted"):
                dist.barrier()


def beside_gloo(rank, size):
    with world("gloo", rank, size):
        with pytest.raises(ac.InvalidArgument, match='needs a process group on "actorcomm"'):
            CodecState("fp16")
        dist.all_reduce(x := torch.ones(2), group=dist.new_group(backend=OURS))
        dist.all_reduce(x)
        assert x.tolist() == [4, 4]
    with world("gloo", rank, size):
        with pytest.raises(ac.InvalidArgument, match="must have all ranks"):
            dist.new_group([rank], backend=OURS)
        with pytest.raises(ac.InvalidArgument, match="each key of pg_options must be one of"):
            dist.new_group(backend=OURS, pg_options={"on_failure": "shrink"})


def lose_ranks():
    assert threading.active_count() == psutil.Process().num_threads() == 1  # after the imports
    import torch._dynamo  # noqa: F401 (Each rank would, for DDP.)

    fork_ranks(dies_in_backward, 3, exit_codes=[0, KILLED, 0])
    fork_ranks(leaves_early, 3)
    fork_ranks(never_destroys, 2)
    short = datetime.timedelta(seconds=0.1)
    with pytest.raises(BackendError, match=r"rank 1 did not come .* init_process_group"):
        dist.init_process_group(OURS, store=dist.HashStore(), rank=0, world_size=2, timeout=short)
    return "done"


def test_a_rank_that_is_gone_is_named(jobs):
    assert jobs.run(lose_ranks, 1) == {0: "done"}


def starts_again_and_again(port):
    rank, totals = int(os.environ["RANK"]), []

    def add_up():
        dist.all_reduce(x := torch.tensor(rank + 1))
        totals.append(x.item())

    store = dist.FileStore("store", 2)
    ways = [{}, {"init_method": f"tcp://127.0.0.1:{port}"}, {"store": store}, {"store": store}]
    for way in ways:
        dist.init_process_group(OURS, rank=rank, world_size=2, **way)
        add_up()
        with pytest.raises(ac.ActorcommError, match="already connected"), ac.connect():
            pass
        dist.destroy_process_group()
    for how in ("future", "recv", "barrier"):
        keeps_waiting(rank, 2, how)
    waits_briefly(rank, 2)
    beside_gloo(rank, 2)
    until(lambda: threading.active_count() == 1, "our threads to end")

    with ac.connect() as comm:
        dist.init_process_group(OURS, rank=rank, world_size=2, store=store)
        add_up()
        totals.append(comm.all_reduce(rank + 1).wait())
    return totals  # and exits without destroy_process_group


def test_every_store_and_every_timeout_in_one_process(jobs):
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    results = jobs.run(starts_again_and_again, 2, jobs.reserve_port(), environment=environment)
    assert results == {0: [3] * 6, 1: [3] * 6}
