"""Runs the real source of CUDA kernels on the host, one thread after another."""

import ctypes
import fcntl
import functools
import hashlib
import math
import os
import subprocess
from pathlib import Path

import numpy as np

from cupy import _blocks, _machine
from cupy._array import ndarray
from cupy._compute import operand
from cupy._driver import CUDADriverError
from cupy.cuda.compiler import CompileException
from cupy.cuda.memory import MemoryPointer
from cupy.cuda.stream import _current_queue

_COMPILER = "g++ -x c++ -std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -w"
_ENTRIES = """
extern "C" int shim_describe(int* _out) { return shim::describe(@, _out); }
extern "C" void shim_launch(dim3* _sizes, void** _values) { shim::launch(@, _sizes, _values); }
"""
_MOST_PARAMETERS = 256
_MOST_THREADS = 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


@functools.cache
def _compiled(code, name, options):
    """The library, and the size and alignment of each parameter."""
    shim = Path(__file__).with_name("shim.h").read_text()
    # As options, they would rename things in the shim too.
    macros = [f"#define {' '.join(_macro(each))}" for each in options if each.startswith("-D")]
    source = "\n".join([shim, *macros, '#line 1 "kernel.cu"', code, _ENTRIES.replace("@", name)])
    command = _COMPILER.split()
    cache = Path(os.environ["CUPY_DOUBLE_KERNELS"])
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:32]}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a job all want it at the same moment.
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}.draft")
            command += ["-", "-o", str(draft)]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode:
                raise CompileException(result.stderr)
            draft.rename(path)
    library, described = ctypes.CDLL(str(path)), (ctypes.c_int * (2 * _MOST_PARAMETERS))()
    end = 2 * library.shim_describe(described)
    return library, list(zip(described[0:end:2], described[1:end:2], strict=True))


def _macro(option):
    name, has_value, value = option.removeprefix("-D").strip().partition("=")
    return name, value if has_value else "1"


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        if not isinstance(options, tuple):
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options = code, name, options

    def compile(self, log_stream=None):
        _machine.current_device()
        _compiled(self.code, self.name, self.options)

    def __call__(self, grid, block, args, *, shared_mem=0):
        if not all(isinstance(each, tuple) for each in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        queue = _current_queue()
        library, parameters = _compiled(self.code, self.name, self.options)
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        fits = all(size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True))
        if not fits or min(grid + block) < 1 or math.prod(block) > _MOST_THREADS:
            raise self._misuse(f"has a grid of {grid} and blocks of {block}")
        if len(args) != len(parameters):
            raise self._misuse(f"takes {len(parameters)} arguments, and got {len(args)}")
        values, guards = list(map(_as_bytes, args)), []
        for place, (value, (size, alignment)) in enumerate(zip(values, parameters, strict=True)):
            if len(value) != size:
                raise self._misuse(f"takes {size} bytes as argument {place}, and got {len(value)}")
            if alignment and (address := int.from_bytes(value, "little")):
                if address % alignment:
                    raise self._misuse(f"got a misaligned pointer as argument {place}")
                _blocks.span(address, 0, queue.device)
                owner = _blocks.find(address)
                guards.append(owner.bytes[owner.size : owner.size + _blocks.GUARD_BYTES])
        sizes = (ctypes.c_uint * 6)(*grid, *block)
        queue.put(functools.partial(self._run, library, sizes, values, guards))

    def _run(self, library, sizes, values, guards):
        before = [guard.tobytes() for guard in guards]
        library.shim_launch(sizes, (ctypes.c_char_p * len(values))(*values))
        if before != [guard.tobytes() for guard in guards]:
            raise _machine.misuse(f"kernel {self.name} wrote past the end of an allocation")

    def _misuse(self, text):
        return _machine.misuse(
            f"kernel {self.name} {text}", _machine.INVALID_VALUE, CUDADriverError
        )


def _as_bytes(argument):
    if isinstance(argument, ndarray):
        operand(argument)
        argument = argument.data
    if argument is None or isinstance(argument, MemoryPointer):
        return np.uint64(0 if argument is None else argument.ptr).tobytes()
    if type(argument) in _PYTHON_SCALARS:
        argument = _PYTHON_SCALARS[type(argument)](argument)
    if isinstance(argument, np.generic | np.ndarray) and argument.size == 1:
        return argument.tobytes()
    raise TypeError(f"Unsupported type {type(argument)}")


class RawModule:
    def __init__(self, code=None, *, options=(), backend="nvrtc", name_expressions=None):
        self.code, self.options, self.name_expressions = code, options, name_expressions

    def get_function(self, name):
        if not name.isidentifier() and name not in (self.name_expressions or ()):
            raise CUDADriverError(500)  # not found
        kernel = RawKernel(self.code, name, self.options)
        kernel.compile()
        return kernel
