"""The double of NCCL works across processes, and fails as the real one would."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.doubles.environment import misuses
from tests.doubles.processes import raises, result, run, started
from tests.jobs import await_mark, die, mark, until

SIZE = 3


def join(rank, size, name="id", device=None):
    import cupy
    from cupy.cuda import nccl

    cupy.cuda.Device(rank if device is None else device).use()
    if rank == 0:
        mark(name, nccl.get_unique_id().hex())
    return cupy, nccl, nccl.NcclCommunicator(size, bytes.fromhex(await_mark(name)), rank)


def stays_stuck(*streams):
    for _ in range(20):
        time.sleep(0.002)
        if any(stream.done for stream in streams):
            return False
    return True


def given(rank):
    return np.arange(2 * SIZE, dtype="f4") * (rank + 1) + rank


def collectives_then_death(rank):
    cupy, nccl, comm = join(rank, SIZE)
    x, f4, results = cupy.asarray(given(rank)), nccl.NCCL_FLOAT32, {}

    def output(name, count=2 * SIZE):
        results[name] = cupy.zeros(count, "f4")
        return results[name].data.ptr

    comm.allReduce(x.data.ptr, output("sum"), x.size, f4, nccl.NCCL_SUM, 0)
    comm.reduce(x.data.ptr, output("max"), x.size, f4, nccl.NCCL_MAX, 1, 0)
    comm.broadcast(x.data.ptr, output("broadcast"), x.size, f4, 1, 0)
    comm.reduceScatter(x.data.ptr, output("scatter", 2), 2, f4, nccl.NCCL_SUM, 0)
    comm.allGather(x.data.ptr, output("gather"), 2, f4, 0)
    nccl.groupStart()
    comm.send(x.data.ptr, x.size, f4, (rank + 1) % SIZE, 0)
    comm.recv(output("ring"), x.size, f4, (rank - 1) % SIZE, 0)
    nccl.groupEnd()
    odd = cupy.asarray([np.nan if rank else 5.0, 2048 if rank == 1 else 1], "f2")
    comm.allReduce(odd.data.ptr, odd.data.ptr, 1, nccl.NCCL_HALF, nccl.NCCL_MIN, 0)
    comm.allReduce(odd[1:].data.ptr, odd[1:].data.ptr, 1, nccl.NCCL_HALF, nccl.NCCL_SUM, 0)
    results = {name: each.get() for name, each in (results | {"odd": odd}).items()}
    assert (nccl.calls["allReduce"], nccl.payload_bytes["allReduce"]) == (3, 28)

    if rank == SIZE - 1:
        die()
    await_mark("dead")
    comm.allReduce(x.data.ptr, x.data.ptr, x.size, f4, nccl.NCCL_SUM, 0)
    assert stays_stuck(cupy.cuda.Stream.null)
    comm.check_async_error()
    comm.abort()
    assert (x.get() > 1e30).all()
    return results


def test_collectives_work_until_a_peer_dies(tmp_path):
    with contextlib.ExitStack() as stack:
        *survivors, victim = [
            stack.enter_context(started(collectives_then_death, rank, folder=tmp_path, count=SIZE))
            for rank in range(SIZE)
        ]
        assert victim.wait(60) == -signal.SIGKILL
        mark(tmp_path / "dead")
        inputs = np.array([given(rank) for rank in range(SIZE)])
        for rank, survivor in enumerate(survivors):
            expected = {
                "sum": inputs.sum(0),
                "max": inputs.max(0) * (rank == 1),
                "broadcast": inputs[1],
                "scatter": inputs.sum(0)[2 * rank : 2 * rank + 2],
                "gather": inputs[:, :2].ravel(),
                "ring": inputs[rank - 1],
                "odd": np.array([5, 2048]),  # The NaNs and both ones are lost.
            }
            np.testing.assert_equal(result(survivor), expected)
    assert misuses(tmp_path) == []


def join_and_report(rank):
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(join, rank, 2)
        until(lambda: list(Path().glob(f"*/nccl-*/seat.{rank}")))
        if rank == 0:
            die()
        time.sleep(0.1)
        os._exit(int(joining.done()))


def test_the_constructor_hangs_if_a_rank_has_died(tmp_path):
    for rank, status in enumerate([-signal.SIGKILL, 0]):
        with started(join_and_report, rank, folder=tmp_path) as process:
            assert process.wait(60) == status


def pair(name, devices=(0, 1)):
    with ThreadPoolExecutor(2) as pool:
        joins = [pool.submit(join, rank, 2, name, device) for rank, device in enumerate(devices)]
        return [each.result()[2] for each in joins]


def misbehave():
    """Returns a word from each misuse that it has made."""
    cupy, nccl, comm = join(0, 1)
    x, f4, made = cupy.zeros(8, "f4"), nccl.NCCL_FLOAT32, []
    at = x.data.ptr

    @contextlib.contextmanager
    def refused(text, times=1):
        made.extend([text] * times)
        with raises(RuntimeError, text):
            yield

    with refused("second communicator"):
        nccl.NcclCommunicator(1, bytes.fromhex(await_mark("id")), 0)
    with refused("128 bytes"):
        nccl.NcclCommunicator(1, b"short", 0)
    with refused("Duplicate GPU", times=2):
        pair("same", devices=(0, 0))
    with refused("overrun"):
        comm.allReduce(at, at, 9, f4, 0, 0)
    with refused("not in device memory"):
        comm.allReduce(np.zeros(8).ctypes.data, at, 8, f4, 0, 0)
    with refused("invalid in"):
        comm.allReduce(at, at, 8, 12, 0, 0)
    with refused("overlap"):
        comm.allReduce(at, at + 4, 4, f4, 0, 0)
    with refused("unbalanced"):
        nccl.groupEnd()

    async def on_loop():
        comm.allReduce(at, at, 8, f4, 0, 0)

    with refused("asyncio"):
        asyncio.run(on_loop())

    other = join(0, 1, "other")[2]
    comm.allReduce(at, at, 8, f4, 0, 0)
    with refused("two communicators"):
        other.allReduce(at, at, 8, f4, 0, 0)
    other.destroy()
    with refused("after abort or destroy"):
        other.check_async_error()

    nccl.faults.group_blocks = True
    blocked = threading.Thread(target=comm.send, args=(at, 8, f4, 0, 0))
    blocked.start()
    until(lambda: not nccl.faults.group_blocks)
    with refused("abort overlaps another thread"):
        comm.abort()
    with refused("allReduce overlaps another thread"):
        comm.allReduce(at, at, 8, f4, 0, 0)
    nccl.faults.release()
    blocked.join()
    nccl.faults.async_error = 6
    with raises(nccl.NcclError, "REMOTE"):
        comm.check_async_error()
    comm.abort()

    comms, streams, buffers = pair("pair"), [], []
    for rank, each in enumerate(comms):
        with cupy.cuda.Device(rank):
            streams.append(stream := cupy.cuda.Stream(non_blocking=True))
            buffers.append(cupy.empty(2, "f4"))
        each.send(buffers[rank].data.ptr, 1, f4, 1 - rank, stream.ptr)
        each.recv(buffers[rank].data.ptr + 4, 1, f4, 1 - rank, stream.ptr)
    assert stays_stuck(*streams), "an exchange outside a group must deadlock"
    for each, stream in zip(comms, streams, strict=True):
        each.abort()
        stream.synchronize()

    comms = pair("mismatched")
    for rank, each in enumerate(comms):
        each.bcast(buffers[rank].data.ptr, 2, f4, rank, streams[rank].ptr)
    until(lambda: all([streams[0].done, streams[1].done]))
    for each in comms:
        with refused("mismatched"):
            each.check_async_error()
        each.abort()

    join(0, 1, "dropped")
    left_open = threading.Thread(target=nccl.groupStart)
    left_open.start()
    left_open.join()
    return [*made, "garbage-collected", "ended inside a group"]


def test_each_misuse_raises_and_is_recorded(tmp_path):
    made = run(misbehave, folder=tmp_path)
    for text, recorded in zip(made, misuses(tmp_path), strict=True):
        assert text in recorded


def hang():
    from cupy.cuda import nccl

    def hangs(switch, call, *arguments):
        setattr(nccl.faults, switch, True)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(call, *arguments)
            until(lambda: not getattr(nccl.faults, switch))
            time.sleep(0.02)
            hung.append(not future.done())
            nccl.faults.release()
            return future.result()

    hung = []
    hangs("abort_hangs", hangs("constructor_hangs", join, 0, 1)[2].abort)
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    for comm in pair("shared", devices=(0, 0)):
        comm.destroy()
    return hung


def test_switches_make_calls_hang_and_let_ranks_share_a_device(tmp_path):
    assert run(hang, folder=tmp_path) == [True, True]
    assert misuses(tmp_path) == []
