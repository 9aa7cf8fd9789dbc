"""What is particular to GPU arrays: where results lie, streams, numerics, and the bus."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays.dtypes import by_name
from actorcomm.telemetry.counts import Transfers


def on_three_gpus(comm):
    import cupy

    assert comm.device == f"cuda:{cupy.cuda.Device().id}"
    for check in (stay_on_the_gpu, numerics, streams, mixed_values, mistakes, messages, groups):
        check(comm, cupy)
    return comm.device


def stay_on_the_gpu(comm, cupy):
    x, ring = cupy.arange(6000.0) + comm.rank, ((comm.rank + 1) % 3, (comm.rank - 1) % 3)
    operations = [
        *(comm.all_reduce(x.astype(name), "max") for name in ("float16", "int16", "int32")),
        comm.all_reduce({"a": x, "b": [x[::2]]}, "mean"),
        comm.reduce(x, 1),
        comm.reduce_scatter(x[1:]),
        comm.all_gather(x),
        comm.all_gather_list(x[comm.rank :]),
        comm.gather(x, 2),
        comm.broadcast(x if comm.rank == 1 else None, 1),
        comm.scatter(x.reshape(3, -1) if comm.rank == 2 else None, 2),
        comm.all_to_all(x.reshape(3, -1)),
        comm.send(x, ring[0]),
    ]
    assert isinstance(comm.recv(ring[1]).wait(), cupy.ndarray)
    for operation in operations:
        operation.wait()
        assert operation.algorithm == "nccl", operation
    assert operations[2].bytes_sent == 6000 * 4
    stats = comm.stats()
    assert stats.to_host == stats.to_device == Transfers(0, 0, 0.0)
    on_host = comm.all_reduce(np.ones(3))
    assert (type(on_host.wait()), on_host.algorithm) == (np.ndarray, "shm")


def numerics(comm, cupy):
    def reduced(values, name, op):
        own = cupy.asarray(np.array(values[comm.rank], by_name(name)))
        return comm.all_reduce(own, op).wait().get().tolist()

    assert reduced([[40000, 2**-24]] * 3, "float16", "mean") == [40000, 2**-24]
    assert reduced([2048, 1, 1], "float16", "sum") == 2050  # Each 1 alone would be rounded away.
    assert reduced([256, 1, 1], "bfloat16", "sum") == 258
    for name in ("float16", "bfloat16", "float32", "float64"):
        for op in ("min", "max"):
            rows = [[2, 7, np.nan, 1], [np.nan, 2, 7, 3], [7, np.nan, 2, 2]]
            assert np.array_equal(
                reduced(rows, name, op), [np.nan] * 3 + [1 if op == "min" else 3], equal_nan=True
            )
    assert reduced([90, 90, 0], "int8", "sum") == -76
    assert reduced([2**53, 1, 0], "int64", "sum") == 2**53 + 1
    assert reduced([1, 2, 2], "int32", "mean") == 5 / 3
    assert reduced([1 + 2j, 3 + 4j, 1], "complex64", "prod") == -5 + 10j
    assert comm.all_reduce(cupy.ones(2, bool)).wait().view("u1").get().tolist() == [1, 1]
    weighted = comm.all_reduce(cupy.full(2, comm.rank, "f2"), "mean", weight=comm.rank).wait()
    assert weighted.get().tolist() == [np.float16(5 / 3)] * 2


def streams(comm, cupy):
    """Nothing here synchronises before a call, and results are read on yet another stream."""
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    doubled = []
    for step in range(4):
        with producer:
            x = cupy.zeros(1 << 16, "f4")
            for _ in range(20):
                x += comm.rank + step
            operations = comm.all_reduce(x), comm.all_reduce(x[::2].copy(), out=x[::2])
        with consumer:
            doubled.append(2 * operations[0].wait())  # Its memory is dropped before this has run.
            assert (operations[1].wait().get() == 60 * (1 + step)).all()
        del operations
    with consumer:
        assert [set(each.get().tolist()) for each in doubled] == [{120 * n} for n in (1, 2, 3, 4)]


def mixed_values(comm, cupy):
    state = {
        "gpu": cupy.arange(3) + 5,
        "host": np.ones(3, np.longdouble),
        "n": np.int8(3),
        "s": "x",
    }
    got = comm.broadcast(state if comm.rank == 1 else None, 1).wait()
    assert [*map(type, got.values())] == [*map(type, state.values())]
    assert (got["gpu"].get().tolist(), got["host"].tolist(), got["n"]) == ([5, 6, 7], [1, 1, 1], 3)
    sums = comm.all_reduce([cupy.ones(2), np.ones(2), 1.5]).wait()
    assert [*map(type, sums)] == [cupy.ndarray, np.ndarray, float]
    assert (sums[0].get().tolist(), sums[1].tolist(), sums[2]) == ([3, 3], [3, 3], 4.5)
    library = np if comm.rank == 2 else cupy
    for _ in range(2):
        total = comm.all_reduce(library.full(2, comm.rank)).wait()
        assert (type(total), total.tolist()) == (library.ndarray, [3, 3])
        for root in (0, 2):
            got = comm.broadcast(library.full(2, comm.rank), root).wait()
            assert (type(got), got.tolist()) == (library.ndarray, [root, root])
    own = {"weights": cupy.full(2, comm.rank)}
    assert comm.sync(own).wait()["weights"].get().tolist() == [0, 0]
    plan = comm.plan({"a": ac.Call("all_reduce", own["weights"]), "b": ac.Call("all_gather", "a")})
    assert plan.wait().run().wait()["b"].get().tolist() == [[3, 3]] * 3


def mistakes(comm, cupy):
    with pytest.raises(ac.Mismatch, match=r"rank 1 called all_reduce\(float64 \(9,\)"):
        comm.all_reduce(cupy.ones(8 + (comm.rank == 1))).wait()
    with pytest.raises(ac.InvalidArgument, match="not on the same device as x"):
        comm.all_reduce(cupy.ones(2), out=np.ones(2))
    assert comm.all_reduce(cupy.ones(1)).wait().item() == 3


def messages(comm, cupy):
    """A small message on the host must not overtake a large one from the GPU."""
    sent = [cupy.arange(1 << 18), "text", {"a": cupy.ones(0), "b": np.ones(2)}, cupy.ones(0), 7]
    for to in comm.members:
        sends = [comm.send(x, to, tag="in order") for x in sent]
        for send in sends:
            send.wait()  # before any recv
    for source in comm.members:
        got = [comm.recv(source, tag="in order").wait() for _ in sent]
        assert [*map(type, got)] == [*map(type, sent)]
        assert np.array_equal(got[0].get(), np.arange(1 << 18))
        assert [*map(type, got[2].values())] == [cupy.ndarray, np.ndarray]


def groups(comm, cupy):
    """Each rank starts its groups' calls in another order, which would deadlock bare NCCL."""
    lists = [(0, 1), (1, 2), (2, 0), (0, 1, 2), (2, 1, 0)]
    own = [ranks for ranks in lists[comm.rank :] + lists[: comm.rank] if comm.rank in ranks]
    made = [comm.group(ranks) for ranks in own]
    started = [
        (group, step, group.all_reduce(cupy.full(500, 10**comm.rank * step)))
        for group in made
        for step in range(6)
    ]
    for group, step, operation in started:
        assert set(operation.wait().tolist()) == {sum(10**rank for rank in group.members) * step}


def test_three_gpus(jobs, gpus):
    job = jobs.start(on_three_gpus, 3, environment=gpus(3))
    assert all(device.startswith("cuda:") for device in job.results().values())
    assert job.output == ""


def beside_cpu_ranks(comm):
    import cupy

    library = np if comm.device == "cpu" else cupy
    values = np.random.default_rng(comm.rank).standard_normal(30_000).astype("f4")
    x = library.asarray(values.copy())
    operation = comm.all_reduce(x, "mean", out=x)
    assert operation.wait() is x
    stats = comm.stats()
    halves = comm.all_reduce(library.asarray(np.array([40000, 2**-24], "f2")), "mean").wait()
    assert halves.tolist() == [40000, 2**-24]
    got = comm.broadcast(x if comm.rank == 0 else None, 0).wait()
    assert type(got) is library.ndarray
    return values, np.array(x.tolist(), "f4"), operation.algorithm, stats


def test_gpus_reduce_among_themselves_and_each_crosses_with_its_share(jobs, gpus):
    flags = ["--devices", "0,cpu,1,cpu,2"]
    results = jobs.run(beside_cpu_ranks, 5, flags=flags, environment=gpus(3))
    mean = np.mean([values for values, *_ in results.values()], axis=0, dtype="f8")
    for rank, (_, result, algorithm, stats) in results.items():
        assert result.tobytes() == results[0][1].tobytes()
        np.testing.assert_allclose(result, mean, atol=1e-6)
        share = 0 if rank % 2 else 40_000
        assert (algorithm, stats.to_host.bytes) == ("nccl+host", share)
        assert stats.to_device.bytes == 2 * share
        assert (stats.to_host.seconds > 0) == (stats.to_device.seconds > 0) == bool(share)


def test_a_lone_gpu_crosses_with_its_whole_array_and_says_so_once(jobs, gpus):
    job = jobs.start(beside_cpu_ranks, 2, flags=["--devices", "0,cpu"], environment=gpus(1))
    _, _, algorithm, stats = job.results()[0]
    assert (algorithm, stats.to_host.bytes, stats.to_device.bytes) == ("shm", 120_000, 120_000)
    assert job.output.count("cross the host's memory, because there is no GPU") == 1


def with_tensors(comm, is_real):
    import torch

    if not is_real:
        from tests.doubles import torch_cuda

        torch_cuda.install()
    if not torch.cuda.is_available():
        return None
    device, ring = comm.device, ((comm.rank + 1) % 2,) * 2
    for dtype in (torch.float32, torch.bfloat16, torch.int16):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            x = (torch.arange(6) + comm.rank).to(dtype).to(device)
            sent = comm.send(x, ring[0])
            results = [
                comm.all_reduce(x).wait(),
                comm.all_gather(x).wait(),
                comm.broadcast(x if comm.rank else None, 1).wait(),
                comm.recv(ring[1]).wait(),
            ]
            sent.wait()
            assert comm.all_reduce(x, out=x).wait() is x
        assert all(each.device == x.device and each.dtype == dtype for each in results)
        rows = [[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]]
        total = [1, 3, 5, 7, 9, 11]
        got = [each.cpu().tolist() for each in (*results, x)]
        assert got == [total, rows, rows[1], rows[ring[1]], total]
    with ThreadPoolExecutor(1) as elsewhere:  # There, torch's current device is 0.
        assert elsewhere.submit(lambda: comm.all_reduce(x + x).wait()).result()[5].item() == 44
    if not is_real:
        import cupy

        x = torch.ones(1 << 18).to(device)
        torch_cuda.cache.append(cupy.empty(1 << 20))
        (pool := cupy.get_default_memory_pool()).set_limit(size=pool.used_bytes())
        assert comm.all_reduce(x).wait()[7].item() == 2
    return comm.stats().to_host.bytes


def test_torch_tensors_stay_on_their_device(jobs, gpus, request):
    results = jobs.run(
        with_tensors, 2, is_real := request.config.getoption("gpu"), environment=gpus(2)
    )
    if is_real and results[0] is None:
        pytest.skip("this torch was built without CUDA, or for a newer driver")
    assert results == {0: 0, 1: 0}
