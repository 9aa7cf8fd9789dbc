"""Which device a rank gets, and what it is told when something is missing. Only on the double."""

import atexit
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays.device_names import parse_device
from tests.comm.places import use_gpu
from tests.gpu import real

VISIBLE = {"CUDA_VISIBLE_DEVICES": "2,0"}


def sum_on_own_device(comm):
    import cupy

    device = comm.device
    operation = comm.all_reduce((np if device == "cpu" else cupy).full(4, comm.rank + 1))
    assert operation.wait().tolist() == [comm.size * (comm.size + 1) // 2] * 4
    bus = None if device == "cpu" else cupy.cuda.runtime.deviceGetPCIBusId(cupy.cuda.Device().id)
    return device, bus, operation.algorithm


def test_each_nodes_ranks_take_the_visible_gpus_in_turn(jobs, doubled):
    every = jobs.run(sum_on_own_device, 3, environment=doubled(3))
    assert [(name, how) for name, _, how in every.values()] == [
        (f"cuda:{index}", "nccl") for index in range(3)
    ]
    job = jobs.start(sum_on_own_device, [2, 1], environment=doubled(3) | VISIBLE)
    some = job.results()
    assert [name for name, _, _ in some.values()] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [bus for _, bus, _ in some.values()] == [every[index][1] for index in (2, 0, 2)]
    assert "nccl" not in [how for _, _, how in some.values()]
    assert "because ranks 0, 2 share a GPU, which NCCL refuses" in job.output


@pytest.mark.parametrize("setting", [{}, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}])
def test_both_ways_to_share_one_gpu_use_nccl(jobs, doubled, setting):
    shared = real.sharing(doubled(1), 1) | setting
    results = jobs.run(sum_on_own_device, 2, flags=["--devices", "0,1"], environment=shared)
    assert {(name, how) for name, _, how in results.values()} == {("cuda:0", "nccl")}


def frugal(comm):
    from cupy import _machine

    cupy = use_gpu(comm)
    x = cupy.ones(1 << 18, "f4")
    cupy.get_default_memory_pool().set_limit(size=int(2.1 * x.nbytes))
    for _ in range(4):
        comm.all_reduce(x, out=x).wait()
    with ThreadPoolExecutor(1) as elsewhere:  # Its current device is 0.
        gathering = elsewhere.submit(comm.all_gather_list, [x[:2], x[:1]]).result()
    assert [[each.tolist() for each in row] for row in gathering.wait()] == [[[16, 16], [16]]] * 2
    atexit.register(lambda: print("contexts", sorted(_machine.contexts - {int(comm.device[-1])})))


def test_a_rank_takes_one_more_buffer_and_touches_no_other_gpu(jobs, doubled):
    job = jobs.start(frugal, 2, environment=doubled(2))
    job.results()
    assert job.output.count("contexts []") == 2, job.output


def refusal(comm, how):
    import cupy
    from cupy.cuda import nccl

    nccl.available = not (how == "no nccl" and comm.rank == 1)
    with cupy.cuda.Device(1 if how == "other gpu" else int(comm.device[-1])):
        x = cupy.ones(2)
    with pytest.raises((ac.InvalidArgument, ac.Mismatch)) as caught:
        comm.all_reduce(x).wait()
    assert comm.all_reduce(1).wait() == 2
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "count", "transport", "text"),
    [
        ("no nccl", 2, "auto", "CuPy does not find on rank 1. Run `pip install '.[cuda12]'`"),
        ("shared", 1, "nccl", "ranks 0, 1 share a GPU, which NCCL refuses"),
        ("other gpu", 2, "auto", "x is on cuda:1, and this rank's device is cuda:0"),
    ],
)
def test_all_ranks_hear_why_nccl_cannot_run_and_go_on(jobs, doubled, how, count, transport, text):
    results = jobs.run(refusal, 2, how, transport=transport, environment=doubled(count))
    assert all(text in message for message in results.values()), results


def refusals_at_connect():
    def message(**options):
        with pytest.raises(ac.Unavailable) as caught, ac.connect(**options):
            pass
        return str(caught.value)

    sys.modules["cupy"] = None
    without_cupy = message(transport="nccl")
    del sys.modules["cupy"]
    return without_cupy, message(transport="nccl"), message(device=1)


def test_connect_names_what_is_missing(jobs, doubled):
    [(no_cupy, no_gpu, too_high)] = jobs.run(
        refusals_at_connect, 1, environment=doubled(0)
    ).values()
    assert "need CuPy, and it is not installed. Run `pip install '.[cuda12]'`" in no_cupy
    assert "sees no GPU" in no_gpu
    assert "is cuda:1, but it sees 0 GPUs" in too_high


def test_a_program_without_gpu_arrays_loads_no_gpu_library(jobs, doubled):
    assert jobs.run(on_the_host, 2, environment=doubled(2)) == {0: False, 1: False}


def on_the_host(comm):
    comm.all_gather_list(np.ones(1 << 20)).wait()
    return "cupy" in sys.modules


def test_devices_as_people_write_them(jobs):
    written = ["0", 3, " CUDA:1 ", "Cpu"]
    assert [parse_device("it", each) for each in written] == ["cuda:0", "cuda:3", "cuda:1", "cpu"]
    for bad in ("gpu", "cuda", "-1", True, "", "1.0"):
        with pytest.raises(ac.InvalidArgument, match='must be "cpu", "cuda:N"'):
            ac.connect(device=bad)
    job = jobs.start(on_the_host, 3, flags=["--devices", "0,cpu"])
    assert (job.exit_code(), "there are 3 ranks but 2 devices" in job.output) == (2, True)
