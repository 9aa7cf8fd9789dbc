"""The double shows the faults that it is meant to show. Each check runs in a process of its own."""

import sys

import numpy as np

from tests.doubles.environment import misuses
from tests.doubles.processes import raises, run

SCALE = """
extern "C" __global__ void scale(T* x, long long n, float by) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * by;
}
"""


def kinds(folder, *texts):
    """Whether these misuses, and no others, were recorded."""
    found = misuses(folder)
    return len(found) == len(texts) and all(map(str.__contains__, found, texts))


def arrays():
    import ml_dtypes

    import cupy

    def program(xp):
        x = xp.asarray(np.random.default_rng(0).normal(size=(4, 6)).astype("f4"))
        y = np.maximum(x @ x.T, 0.5)[::-1, 1:] - xp.arange(3)
        y[xp.asarray([0, 2])] = y[1]
        y *= 2
        half = x.T.astype(ml_dtypes.bfloat16).reshape(-1)
        top = xp.sort(xp.argpartition(abs(x).ravel(), 20)[20:])
        return [y, y.sum(axis=0), half + half, top, x[x > 0], xp.stack([x, -x]), x.view("u1")[1]]

    for ours, expected in zip(program(cupy), program(np), strict=True):
        np.testing.assert_array_equal(ours.get(), expected, strict=True)
    x = cupy.zeros(3)
    assert isinstance(x.sum(), cupy.ndarray)
    assert not hasattr(x.flags, "writeable")
    assert cupy.empty(8).get().all()
    for refused in (np.asarray, memoryview, np.ones(3).__add__, lambda x: x.astype(">f4")):
        with raises(TypeError):
            refused(x)
    with raises(TypeError):
        cupy.empty(1, np.longdouble)
    with cupy.cuda.Device(1), raises(ValueError, "current device"):
        x + 1
    before = cupy.traffic.copy()
    cupy.asarray(np.ones(5)).sum().item()
    return dict(cupy.traffic - before)


def test_arrays_agree_with_numpy_and_refuse_the_host(tmp_path):
    assert run(arrays, folder=tmp_path) == {"to_device": 40, "to_host": 8}
    assert kinds(tmp_path)


def streams():
    import cupy
    from cupy.cuda import Stream, runtime

    producer, consumer = Stream(non_blocking=True), Stream(non_blocking=True)
    x = cupy.asarray([1, 1], blocking=True)
    with producer:
        x += 1
    seen = {"no event": x.get(consumer)[0], "null stream": x.get()[0]}
    consumer.wait_event(producer.record())
    seen["event"] = x.get(consumer)[0]

    x += 1
    seen["blocking stream"] = x.get(Stream())[0]

    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(16), x.dtype, 2)
    pinned[:] = 0
    copy = (pinned.ctypes.data, x.data.ptr, 16, runtime.memcpyDeviceToHost, consumer.ptr)
    runtime.memcpyAsync(*copy)
    seen["no wait"], event = pinned[0], consumer.record()
    assert runtime.eventQuery(event.ptr) == 0
    seen["polled"] = pinned[0]
    with raises(runtime.CUDARuntimeError):
        runtime.memcpyAsync(*copy[:3], runtime.memcpyHostToDevice, 0)
    with raises(runtime.CUDARuntimeError):
        runtime.memcpyAsync(*copy[:2], 17, *copy[3:])

    with consumer:
        late, address = x.copy(), x.data.ptr
    del x
    assert late.get(consumer)[0] != 3, "memory that was freed early must be spoilt"
    assert cupy.empty(2).data.ptr == address
    return seen


def test_work_runs_only_when_it_is_waited_for(tmp_path):
    stale = {"no event": 1, "null stream": 1, "no wait": 0}
    assert run(streams, folder=tmp_path) == stale | {"event": 2, "blocking stream": 3, "polled": 3}
    assert kinds(tmp_path, "kind", "overrun")


def crowded():
    import threading
    import weakref

    import cupy

    sys.setswitchinterval(1e-5)
    stream, totals = cupy.cuda.Stream(non_blocking=True), []

    def work():
        with stream:
            total = cupy.zeros(4)
            for step in range(100):
                cycle = [cupy.full(4, step)]
                cycle.append(cycle)
                weakref.finalize(cycle[0], lambda: stream.record().done)
                total += cycle[0]
                if step % 10 == 0:
                    stream.synchronize()
            totals.append(total.sum().item())

    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    return totals


def test_threads_and_finalizers_may_share_a_stream(tmp_path):
    assert run(crowded, folder=tmp_path) == [4 * sum(range(100))] * 3
    assert kinds(tmp_path)


def kernels():
    import cupy

    options, x = ("-DT=float", "--fmad=false"), cupy.arange(100, dtype="f4")
    scale = cupy.RawModule(code=SCALE, options=options).get_function("scale")
    scale((4,), (32,), (x[1:], 99, np.float32(0.5)))
    values = x.get()
    with raises(cupy.cuda.driver.CUDADriverError):
        scale((4,), (32,), (x, 100, 0.5))
    with raises(cupy.cuda.driver.CUDADriverError):
        scale((0,), (32,), (x, 0, np.float32(1)))
    scale((4,), (32,), (x, 101, np.float32(0.5)))
    with raises(cupy.cuda.runtime.CUDARuntimeError):
        x.get()
    return values


def test_kernels_run_their_source(tmp_path):
    np.testing.assert_array_equal(run(kernels, folder=tmp_path), np.arange(100) / 2)
    assert kinds(tmp_path, "takes 4 bytes", "grid", "past the end")


def devices():
    import cupy
    from cupy.cuda import runtime

    if cupy.cuda.is_available():
        return [runtime.deviceGetPCIBusId(index) for index in range(runtime.getDeviceCount())]
    with raises(runtime.CUDARuntimeError, "InsufficientDriver"):
        cupy.zeros(1)
    return []


def test_devices_are_those_that_are_visible(tmp_path):
    buses = run(devices, folder=tmp_path, count=3)
    assert len(set(buses)) == 3
    assert run(devices, folder=tmp_path, count=3, CUDA_VISIBLE_DEVICES="2,0") == buses[::-2]
    assert run(devices, folder=tmp_path, count=0) == []


def tensors():
    import torch

    import cupy
    from tests.doubles import torch_cuda

    torch_cuda.install()
    assert not torch.cuda.is_initialized()
    host = torch.arange(6.0).reshape(3, 2)
    tensor = host.to("cuda:1")
    assert (tensor.is_cuda, str(tensor.device), tensor.shape) == (True, "cuda:1", (3, 2))
    assert [row.tolist() for row in tensor[1:]] == host[1:].tolist()
    with raises(BufferError, "different CUDA device"):
        cupy.from_dlpack(tensor)
    with raises(TypeError):
        tensor.numpy()
    torch.cuda.set_device(1)
    shared = cupy.from_dlpack(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert cupy.cuda.get_current_stream().ptr == 0
        assert cupy.cuda.Stream.from_external(torch.cuda.current_stream(1)).ptr != 0
        tensor.add_(1)
        seen = [shared[0, 0].item(), cupy.from_dlpack(tensor)[0, 0].item()]
    assert torch.from_dlpack(shared).data_ptr() == tensor.data_ptr()
    half = host.bfloat16().cuda().requires_grad_()
    with raises(BufferError, "gradient"):
        cupy.from_dlpack(half)
    back = torch.from_dlpack(cupy.from_dlpack(half.detach().view(torch.int16)))
    assert torch.equal(back.view(torch.bfloat16).to("cpu", torch.float32), host)
    assert torch.tensor([1j]).cuda().conj().resolve_conj().item() == -1j
    return seen


def test_tensors_share_memory_but_not_the_current_stream(tmp_path):
    assert run(tensors, folder=tmp_path) == [0, 1]
    assert kinds(tmp_path)
