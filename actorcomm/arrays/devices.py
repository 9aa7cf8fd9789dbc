"""Which device this process's rank has. A program that uses no GPU library never loads one."""

import contextlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Sequence
from typing import Any

from actorcomm.arrays.device_names import CPU
from actorcomm.arrays.gpu import Gpu
from actorcomm.errors import Unavailable, install_command

OLDEST_CUPY = 14
INSTALL_CUPY = f"{install_command('cuda12')}, or the extra cuda13 for CUDA 13"
_NO_LIBRARIES = (False, False)


def load_cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        cause = "it is not installed" if error.name == "cupy" else f"it does not load: {error}"
        raise Unavailable(f"GPU arrays need CuPy, and {cause}. Run {INSTALL_CUPY}.") from None
    if int(cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
        raise Unavailable(
            f"GPU arrays need CuPy {OLDEST_CUPY} or later, and this is {cupy.__version__}. "
            f"Run {INSTALL_CUPY}."
        )
    return cupy


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves. Without CuPy or torch, a program can use none."""
    if "cupy" not in sys.modules and "torch" in sys.modules:
        return int(importlib.import_module("torch").cuda.device_count())
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        return 0
    runtime = load_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError:  # There is no driver, or no device.
        return 0


class _Thread(threading.local):
    is_worker = False
    entered: Gpu | None = None


class Assignment:
    """Ranks of a node take its GPUs in turn, unless a device is named."""

    def __init__(self) -> None:
        self.gpu: Gpu | None = None  # once the program has turned out to use it
        self._named: str | None = None
        self._local_rank = 0
        self._tried_with, self._has_none = _NO_LIBRARIES, False
        self._lock, self._thread = threading.Lock(), _Thread()

    def assign(self, named: str | None, local_rank: int) -> None:
        if (named, local_rank) != (self._named, self._local_rank):
            self._named, self._local_rank = named, local_rank
            self.gpu, self._tried_with, self._has_none = None, _NO_LIBRARIES, False
        if named is not None or _libraries() != _NO_LIBRARIES:
            self.activate()

    def activate(self) -> str:
        """Make the device current in this thread, for the libraries that are loaded. Name it."""
        _make_current(name := self.name)
        return name

    @property
    def name(self) -> str:
        return self._choose() if self.gpu is None else f"cuda:{self.gpu.index}"

    def in_use(self) -> Gpu | None:
        """The rank's GPU, if the program has loaded a library with which to use it."""
        if self.gpu is None and (libraries := _libraries()) != self._tried_with:
            with contextlib.suppress(Unavailable):  # It is raised when a GPU array is passed.
                if self.name != CPU:
                    self.require()
            self._tried_with = libraries
        return self.gpu

    def mark_callers(self) -> Sequence[Any]:
        """Events for what this thread has queued on the GPU, which an operation must come after."""
        return () if (gpu := self.in_use()) is None else gpu.mark_callers()

    def available(self) -> Gpu | None:
        """The rank's GPU, if it has one and CuPy. A peer's GPU arrays go there."""
        if self.gpu is None and not self._has_none:
            try:
                self.require()
            except Unavailable:
                self._has_none = True
        return self.gpu and self.require()

    def work_here(self) -> None:
        """Make this thread a worker, which uses the rank's stream from whenever there is one."""
        self._thread.is_worker = True
        if self.gpu is not None:
            self.require()

    def require(self) -> Gpu:
        gpu, thread = self.gpu or self._open(), self._thread
        if thread.is_worker and thread.entered is not gpu:
            gpu.enter()
            thread.entered = gpu
        return gpu

    def _open(self) -> Gpu:
        with self._lock:
            cupy = None if self._named == CPU else load_cupy()
            if (name := self.name) == CPU:
                raise Unavailable(self._why_no_gpu())
            self.gpu = self.gpu or Gpu(cupy, int(name.partition(":")[2]))
            return self.gpu

    def _choose(self) -> str:
        if self._named == CPU:
            return CPU
        count = count_gpus()
        if self._named is not None and not count:
            load_cupy()  # Its absence is the likelier cause, and it may see what torch does not.
            count = count_gpus()
        if self._named is None:
            return f"cuda:{self._local_rank % count}" if count else CPU
        if int(self._named.partition(":")[2]) >= count:
            raise Unavailable(
                f"this rank's device is {self._named}, but it sees {count} GPUs. They are numbered "
                "from 0 within CUDA_VISIBLE_DEVICES; `actorcomm doctor` lists them."
            )
        return self._named

    def _why_no_gpu(self) -> str:
        if self._named == CPU:
            return "this rank's device is cpu, so its arrays must be on the host; see comm.device"
        return "this rank sees no GPU; check CUDA_VISIBLE_DEVICES, and run `actorcomm doctor`"


def _libraries() -> tuple[bool, bool]:
    return "cupy" in sys.modules, "torch" in sys.modules


def _make_current(name: str) -> None:
    """Only if it is not already, since choosing a device takes memory there."""
    if name == CPU:
        return
    index = int(name.partition(":")[2])
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and cupy.cuda.runtime.getDevice() != index:
        cupy.cuda.Device(index).use()
    if torch is not None and torch.cuda.is_available() and (index or torch.cuda.is_initialized()):
        torch.cuda.set_device(index)


this_rank = Assignment()
