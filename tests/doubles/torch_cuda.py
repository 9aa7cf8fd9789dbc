"""Makes the CPU build of torch look as if it had CUDA, on the double's memory and streams.

Call `install` in a process that has `environment.gpus`. A tensor there has only what is written
below: anything else raises, and there is no autograd.
"""

import contextlib
import operator
import threading
from typing import TypeVar

import ml_dtypes
import numpy as np
import torch

import cupy
from cupy import _dlpack, _machine

T = TypeVar("T")

_on_host = {"to": torch.Tensor.to, "from_dlpack": torch.from_dlpack}
_DESCRIBING = """dtype shape ndim layout requires_grad requires_grad_ is_sparse is_leaf grad size
    dim numel element_size is_floating_point is_complex __len__ __hash__""".split()


class _Thread(threading.local):
    def __init__(self):
        self.streams = {}
        self.deferred = None  # a device that torch takes for current, though it is not


_thread = _Thread()
_made = []  # torch never destroys a stream.
_is_initialized = False
cache = []  # arrays that stand for what torch's allocator keeps


def install():
    cuda, runtime = torch.cuda, cupy.cuda.runtime
    cuda.is_available, cuda.is_initialized = cupy.cuda.is_available, lambda: _is_initialized
    cuda.device_count = lambda: runtime.getDeviceCount() if cuda.is_available() else 0
    # The two libraries share a thread's current device, but not its current stream.
    cuda.set_device, cuda.device, cuda.current_device = _set_device, _guard, lambda: _index(None)
    cuda.synchronize = lambda device=None: cupy.cuda.Device(_index(device)).synchronize()
    cuda.empty_cache, torch.futures.Future = cache.clear, Future
    cuda.Stream, cuda.current_stream, cuda.stream = Stream, current_stream, stream
    torch.from_dlpack = torch.utils.dlpack.from_dlpack = _from_dlpack
    torch.Tensor.to = _to
    torch.Tensor.cuda = lambda self, device=None: self.to(f"cuda:{_index(device)}")


def _index(device):
    global _is_initialized
    _is_initialized = True
    index = device if isinstance(device, int | None) else torch.device(device).index
    index = _thread.deferred if index is None else index
    return cupy.cuda.get_device_id() if index is None else index


def _set_device(device):
    cupy.cuda.runtime.setDevice(_index(device))
    _thread.deferred = None


@contextlib.contextmanager
def _guard(device):
    """It is around every operation. To go back to a device without a context would make one."""
    before = _index(None)
    _set_device(device)
    try:
        yield
    finally:
        if before in _machine.contexts:
            _set_device(before)
        else:
            _thread.deferred = before


class Future(torch.futures.Future[T]):
    def __init__(self, *, devices=None):
        super().__init__()
        self._devices = {*(devices or ())}

    def set_result(self, result):
        tensors = filter(_is_ours, result) if isinstance(result, list) else ()
        if not self._devices.issuperset(each.device for each in tensors):
            _machine.record_misuse("a future holds CUDA tensors, and orders no streams for them")
        super().set_result(result)


class Stream:
    def __init__(self, device=None, *, _null=False):
        self.device = torch.device("cuda", _index(device))
        with contextlib.nullcontext() if _null else _guard(self.device):
            self._stream = cupy.cuda.Stream(null=_null, non_blocking=True)
        self.cuda_stream = self._stream.ptr
        if not _null:
            _made.append(self)

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def __eq__(self, other):
        return (self.device, self.cuda_stream) == (other.device, other.cuda_stream)

    def synchronize(self):
        with self._working():
            self._stream.synchronize()

    def wait_stream(self, other):
        with other._working():
            event = other._stream.record()
        with self._working():
            self._stream.wait_event(event)

    @contextlib.contextmanager
    def _working(self):
        with _guard(self.device):
            cupys = cupy.cuda.get_current_stream()
            self._stream.use()
            try:
                yield
            finally:
                cupys.use()


def current_stream(device=None):
    return _thread.streams.get(_index(device)) or Stream(device, _null=True)


@contextlib.contextmanager
def stream(chosen):
    index = chosen.device.index
    before, _thread.streams[index] = current_stream(index), chosen
    try:
        with _guard(index):
            yield
    finally:
        _thread.streams[index] = before


def _numpy_dtype(dtype):
    name = str(dtype).removeprefix("torch.")
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _through_cupy(function):
    """As a method whose kernels go to torch's current stream."""

    def method(self, *args):
        with current_stream(self.device)._working():
            plain = [
                each.resolve_conj()._array if _is_ours(each) else each for each in (self, *args)
            ]
            result = function(*plain)
        return self if result is None else CudaTensor(result)

    return method


def _in_place(function):
    def change(*arrays):
        function(*arrays)

    return _through_cupy(change)


def _is_ours(value):
    return isinstance(value, CudaTensor)


class CudaTensor(torch.Tensor):
    is_cuda, is_cpu, is_meta = True, False, False

    def __new__(cls, array, is_conj=False):
        if any(stride < 0 for stride in array.strides):
            raise ValueError("torch has no negative strides; the real one aborts the process here")
        described = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")
        tensor = torch.Tensor._make_subclass(cls, described)
        tensor._array, tensor._is_conj = array, is_conj
        return tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu().")
        if name not in _DESCRIBING:
            raise NotImplementedError(f"the double's CUDA tensors have no {name}")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.cpu()!r} on {self.device}"

    @property
    def device(self):
        return torch.device("cuda", self._array.device.id)

    @property
    def T(self):
        return CudaTensor(self._array.T, self._is_conj)

    def data_ptr(self):
        return self._array.data.ptr

    def is_contiguous(self):
        return self._array.flags.c_contiguous

    def detach(self):
        return CudaTensor(self._array, self._is_conj)

    def conj(self):
        return CudaTensor(self._array, self.is_complex() and not self._is_conj)

    def is_conj(self):
        return self._is_conj

    def is_neg(self):
        return False

    def resolve_conj(self):
        if not self._is_conj:
            return self
        with current_stream(self.device)._working():
            return CudaTensor(self._array.conj())

    def resolve_neg(self):
        return self

    def view(self, first, *rest):
        if isinstance(first, torch.dtype):
            return CudaTensor(self._array.view(_numpy_dtype(first)), self._is_conj)
        self._array._layout.reshape(first, *rest, copy=False)  # It raises if it needs a copy.
        return self.reshape(first, *rest)

    def __getitem__(self, key):
        with current_stream(self.device)._working():
            return CudaTensor(self._array[key], self._is_conj)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def cpu(self):
        with current_stream(self.device)._working():
            values = self.resolve_conj()._array.get()
        if self.dtype is torch.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)

    def item(self):
        return self.cpu().item()

    def tolist(self):
        return self.cpu().tolist()

    clone, reshape = _through_cupy(cupy.copy), _through_cupy(cupy.reshape)
    contiguous = _through_cupy(lambda array: cupy.asarray(array, order="C"))
    __add__, __mul__ = _through_cupy(operator.add), _through_cupy(operator.mul)
    add_ = __iadd__ = _in_place(operator.iadd)
    mul_ = __imul__ = _in_place(operator.imul)
    fill_, copy_ = _in_place(cupy.ndarray.fill), _in_place(cupy.copyto)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        if self._is_conj:
            raise BufferError("Can't export tensors with the conjugate bit set")
        if self.device.index != _index(None):
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return _dlpack.export(self._array, current_stream().cuda_stream, stream)


def _from_dlpack(source, **options):
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack__") else (None, None)
    if kind != _dlpack.CUDA:
        return _on_host["from_dlpack"](source, **options)
    with current_stream(index)._working():
        return CudaTensor(cupy.from_dlpack(source))


def _to(self, *args, **options):
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **_without_copy(options))
    device, dtype = device or self.device, dtype or self.dtype
    if device.type != "cuda":
        return _on_host["to"](self.cpu() if _is_ours(self) else self, *args, **options)
    with current_stream(device)._working():
        if _is_ours(self):
            array = cupy.asarray(self.resolve_conj()._array, _numpy_dtype(dtype))
            return self if array is self._array else CudaTensor(array)
        plain = _on_host["to"](self.detach(), dtype).resolve_conj().resolve_neg()
        bits = plain.view(torch.int16) if dtype is torch.bfloat16 else plain
        return CudaTensor(cupy.asarray(bits.numpy().view(_numpy_dtype(dtype)), blocking=True))


def _without_copy(options):
    return {name: value for name, value in options.items() if name != "copy"}
