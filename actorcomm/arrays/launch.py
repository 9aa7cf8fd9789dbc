"""The CUDA kernels in cuda/: each variant is compiled when it is first launched."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from actorcomm.arrays import loops, sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array, DType

BLOCK_THREADS = 256
MAX_BLOCKS = 4096  # That fills any GPU. Beyond it, each thread takes several elements.
PRELUDE = ("arithmetic", "halves", "stored")
C_FLOATS = {"float32": "float", "float64": "double"}
REAL_VARIANTS = {name: {"REAL": c_type} for name, c_type in C_FLOATS.items()}
# How a kernel is told at run time which floats an array holds.
FORMATS = {"float16": 0, "bfloat16": 1, "float32": 2, "float64": 3}


def format_of(dtype: DType) -> int | None:
    return FORMATS.get(dtype.type.__name__)  # `dtype.name` takes longer than a short loop.


def working_on(arrays: Iterable[Array]) -> contextlib.AbstractContextManager[None]:
    """For a worker's job: `Gpu.working`, if any of these arrays is on the GPU."""
    if any(map(sides.on_gpu, arrays)):
        return this_rank.require().working()
    return contextlib.nullcontext()


class Kernel:
    """The function `name` in cuda/`name`.cu. A variant is a set of macros for it."""

    def __init__(self, name: str, variants: Mapping[str, Mapping[str, str]]) -> None:
        self.name, self.variants = name, variants
        self._compiled: dict[str, Any] = {}

    def source(self) -> str:
        folder = Path(__file__).with_name("cuda")
        return "".join((folder / f"{name}.cu").read_text() for name in (*PRELUDE, self.name))

    def options(self, variant: str) -> tuple[str, ...]:
        macros = (f"-D{macro}={value}" for macro, value in self.variants[variant].items())
        return ("--fmad=false", *macros)  # A fused multiply-add would round unlike the host.

    def launch(self, variant: str, threads: int, *arguments: Any) -> None:
        """On the current stream. Arrays must be dense, an int is an Index, and other numbers are
        numpy scalars of the parameter's very type, since nothing converts them."""
        if not threads:
            return
        gpu = this_rank.require()
        typed = tuple(np.int64(each) if type(each) is int else each for each in arguments)
        blocks = min(-(-threads // BLOCK_THREADS), MAX_BLOCKS)
        with gpu.current():
            if variant not in self._compiled:
                options = self.options(variant)
                self._compiled[variant] = gpu.cupy.RawKernel(self.source(), self.name, options)
            self._compiled[variant]((blocks,), (BLOCK_THREADS,), typed)


class TwinKernel(Kernel):
    """A kernel that works element by element, and its twin of the same name in `loops`.

    Both take the same arguments, before which the CUDA one takes the length.
    """

    def __init__(self, name: str, variants: Mapping[str, Mapping[str, str]]) -> None:
        super().__init__(name, variants)
        self._on_host = getattr(loops, name)

    def run(self, first: Array, *others: Array | float | None) -> None:
        """On the side of `first`, whose type is the variant. A float is rounded to float32 if that
        is the type, and None is a null pointer. The caller sees to it that the arrays fit."""
        if not sides.on_gpu(first):
            self._on_host(first, *others)
            return
        real = np.float32 if first.itemsize == 4 else np.float64
        given = (0 if each is None else each for each in others)  # An Index is a pointer's size.
        typed = (real(each) if type(each) is float else each for each in given)
        self.launch(first.dtype.name, first.size, first.size, first, *typed)
