"""`cupy.ndarray`. It is no numpy array, so the host cannot touch its memory by accident."""

import math
import operator
from dataclasses import dataclass

import numpy as np

import cupy
from cupy import _blocks, _dlpack, _machine, _queues
from cupy._compute import compute, compute_now, lifted, operand, store, supported
from cupy.cuda.memory import MemoryPointer, alloc
from cupy.cuda.stream import _current_queue, get_current_stream


@dataclass(frozen=True)
class Flags:
    c_contiguous: bool
    f_contiguous: bool
    owndata: bool

    def __getitem__(self, name):
        return {"C_CONTIGUOUS": self.c_contiguous, "F_CONTIGUOUS": self.f_contiguous}[name]


class ndarray:
    __slots__ = ("__weakref__", "_layout", "base", "data")
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype, self.base = supported(dtype), None
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if memptr is None:
            if strides is not None:
                raise ValueError("memptr is required if strides is given")
            memptr = alloc(max(math.prod(shape), 0) * dtype.itemsize)
        if not isinstance(memptr, MemoryPointer):
            raise TypeError(f"memptr must be a MemoryPointer, not {type(memptr).__name__}")
        if strides is None:
            outer = shape if order == "F" else shape[::-1]
            steps = [math.prod(outer[:axis]) * dtype.itemsize for axis in range(len(shape))]
            strides = steps if order == "F" else steps[::-1]
        # This numpy array only describes the layout. Its elements are never touched.
        self._layout = _at(memptr.ptr, shape, dtype, tuple(strides))
        self.data = memptr

    shape = property(lambda self: self._layout.shape)
    strides = property(lambda self: self._layout.strides)
    dtype = property(lambda self: self._layout.dtype)
    ndim = property(lambda self: self._layout.ndim)
    size = property(lambda self: self._layout.size)
    itemsize = property(lambda self: self._layout.itemsize)
    nbytes = property(lambda self: self._layout.nbytes)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())

    @property
    def flags(self):
        flags = self._layout.flags
        return Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    def _memory(self):
        """A numpy view that does not keep the memory allocated."""
        if self.size:
            low, high = np.lib.array_utils.byte_bounds(self._layout)
            _blocks.span(low, high - low, self.data.device_id)
        return self._layout

    def _viewed(self, layout):
        data = self.data + (layout.ctypes.data - self._layout.ctypes.data if layout.size else 0)
        view = ndarray(layout.shape, layout.dtype, data, layout.strides)
        view.base = self if self.base is None else self.base
        return view

    # Views

    def view(self, dtype=None):
        return self._viewed(self._layout.view(self.dtype if dtype is None else supported(dtype)))

    def transpose(self, *axes):
        return self._viewed(self._layout.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._viewed(self._layout.swapaxes(axis1, axis2))

    def squeeze(self, axis=None):
        return self._viewed(self._layout.squeeze(axis))

    def reshape(self, *shape, order="C"):
        try:
            return self._viewed(self._layout.reshape(*shape, order=order, copy=False))
        except ValueError:
            dense = self.copy(order)
            return dense._viewed(dense._layout.reshape(*shape, order=order))

    def ravel(self, order="C"):
        return self.reshape(-1) if order == "C" and self.flags.c_contiguous else self.flatten(order)

    @property
    def real(self):
        return self._viewed(self._layout.real)

    @property
    def imag(self):
        return self._viewed(self._layout.imag) if self.dtype.kind == "c" else cupy.zeros_like(self)

    # Copies

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        fits = {"C": self.flags.c_contiguous, "F": self.flags.f_contiguous}.get(order, True)
        if not copy and fits and self.dtype == dtype:
            return self
        result = cupy.empty_like(self, dtype, order)
        store(result, operand(self))
        return result

    def copy(self, order="C"):
        result = cupy.empty_like(self, order=order)
        store(result, self._memory())  # It alone may come from another device.
        return result

    def flatten(self, order="C"):
        return self.copy(order).reshape(-1, order=order)

    def fill(self, value):
        if isinstance(value, ndarray | np.ndarray) and value.shape:
            raise ValueError(f"non-scalar {type(value)} cannot be used for fill")
        if isinstance(value, ndarray):
            return store(self, operand(value))
        scalar = np.empty((), self.dtype)
        scalar.fill(value)
        return store(self, scalar)

    def sort(self, axis=-1):
        memory = operand(self)
        _current_queue().put(lambda: memory.sort(axis))

    # Indexing

    def __len__(self):
        return len(self._layout)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = _on_device(key)
        if not (arrays := [part for part in key if isinstance(part, ndarray)]):
            return self._viewed(self._layout[key if Ellipsis in key else (*key, ...)])
        has_mask = any(part.dtype == bool for part in arrays)
        return (compute_now if has_mask else compute)(operator.getitem, self, key)

    def __setitem__(self, key, value):
        key = _on_device(key)
        if any(isinstance(part, ndarray) for part in key):
            places = tuple(operand(part) if isinstance(part, ndarray) else part for part in key)
            given = cupy.asarray(value, self.dtype) if np.ndim(value) else value
            target, values = operand(self), operand(given) if isinstance(given, ndarray) else given
            _current_queue().put(lambda: target.__setitem__(places, values))
        elif isinstance(value, ndarray):
            cupy.copyto(self[key], value._viewed(operand(value)), casting="unsafe")
        else:
            self[key].fill(value)

    # The bus

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty_like(self._layout, order=order)
        self._check_host_array(out)
        source = self._memory()
        work = self._bus(stream, "to_host").put(lambda: np.copyto(out, source))
        if blocking:
            work.wait()
        return out

    def set(self, arr, stream=None):
        self._check_host_array(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        is_pinned = _blocks.find(arr.ctypes.data) is not None
        target, source = self._memory(), arr if is_pinned else arr.copy()
        self._bus(stream, "to_device").put(lambda: np.copyto(target, source))

    def _check_host_array(self, array):
        if not isinstance(array, np.ndarray) or array.dtype != self.dtype:
            raise TypeError(f"a numpy.ndarray of {self.dtype} is needed")
        if array.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {array.shape}")

    def _bus(self, stream, direction):
        _machine.traffic[direction] += self.nbytes
        device = self.data.device_id
        return _queues.find((stream or get_current_stream(device)).ptr, device)

    def __reduce__(self):
        return cupy.array, (self.get(),)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    # Protocols

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if method != "__call__" or not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        return compute(ufunc, *inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        module = {"numpy": cupy, "numpy.linalg": cupy.linalg}.get(func.__module__)
        ours = getattr(module, func.__name__, None)
        return NotImplemented if ours in (None, func) else ours(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": get_current_stream().ptr or _queues.LEGACY,
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the double exports to the array's own device only")
        return _dlpack.export(self, get_current_stream(self.data.device_id).ptr, stream)

    def __dlpack_device__(self):
        return _dlpack.CUDA, self.data.device_id

    def clip(self, min=None, max=None, out=None):
        return compute(np.clip, self, min, max, out=out)


class _Address:
    def __init__(self, interface):
        self.__array_interface__ = interface


def _at(address, shape, dtype, strides):
    if not math.prod(shape):
        return np.empty(shape, dtype)
    interface = {"version": 3, "shape": shape, "strides": strides, "data": (address or 1, False)}
    return np.asarray(_Address(interface | {"typestr": f"|V{dtype.itemsize}"})).view(dtype)


def _on_device(key):
    """CuPy takes lists and host arrays as indices."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(
        cupy.asarray(part) if isinstance(part, list | np.ndarray | bool) else part for part in parts
    )


def _through_host(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _operator(ufunc, reflected=False, in_place=False):
    def method(self, other):
        if getattr(other, "__array_ufunc__", ufunc) is None:
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return compute(ufunc, *operands, out=self if in_place else None)

    return method


def _add_methods():
    methods = {}
    for name in "item tolist tobytes".split():
        methods[name] = _through_host(name)
    for name in "bool int float complex repr str format".split():
        methods[f"__{name}__"] = _through_host(f"__{name}__")
    for name in """all any argmax argmin argpartition argsort cumprod cumsum dot max mean min prod
        round std sum take var conj""".split():
        methods[name] = lifted(getattr(np, name))
    methods["nonzero"] = lifted(np.nonzero, compute_now)
    unary = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
    methods |= {f"__{name}__": lifted(ufunc) for name, ufunc in unary.items()}
    for pair in "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal".split():
        name, ufunc = pair.split(":")
        methods[f"__{name}__"] = _operator(getattr(np, ufunc))
    for pair in """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide
        mod:remainder pow:power and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift
        rshift:right_shift matmul:matmul""".split():
        name, ufunc = pair.split(":")
        methods[f"__{name}__"] = _operator(getattr(np, ufunc))
        methods[f"__r{name}__"] = _operator(getattr(np, ufunc), reflected=True)
        if name != "matmul":
            methods[f"__i{name}__"] = _operator(getattr(np, ufunc), in_place=True)
    for name, method in methods.items():
        setattr(ndarray, name, method)


_add_methods()
