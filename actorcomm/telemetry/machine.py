"""What the system says of a rank's memory and GPU. The rank may ask, and so may its node."""

import contextlib
import functools
import importlib
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from actorcomm.telemetry.figures import Gpu, RankStats

CGROUPS = Path("/sys/fs/cgroup")


def with_machine(stats: RankStats, pid: int) -> RankStats:
    """Fill in what takes system calls."""
    memory, pressures = dict(stats.memory), list[float]()
    with contextlib.suppress(psutil.Error):
        memory["resident"] = psutil.Process(pid).memory_info().rss
        pressures.append(host_pressure(pid))
    gpu = stats.gpu and read_gpu(stats.gpu.bus_id)
    if gpu is not None and gpu.memory_used is not None and gpu.memory_total:
        memory["gpu"] = gpu.memory_used
        pressures.append(gpu.memory_used / gpu.memory_total)
    return replace(stats, memory=memory, memory_pressure=max(pressures, default=None), gpu=gpu)


def host_pressure(pid: int) -> float:
    """From 0 to 1, of the tightest limit: the machine's, a cgroup's or ulimit."""
    machine, process = psutil.virtual_memory(), psutil.Process(pid)
    limit, _ = process.rlimit(resource.RLIMIT_AS)
    own = 0 if limit == resource.RLIM_INFINITY else process.memory_info().vms / limit
    return float(max(1 - machine.available / machine.total, own, *_of_cgroups(pid)))


def _of_cgroups(pid: int) -> list[float]:
    """Of the process's in version 2, and of those above it that have a limit."""
    shares = []
    with contextlib.suppress(OSError):
        own = Path(Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::/")[2].strip())
        for folder in (CGROUPS / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((folder / "memory.max").read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / "memory.current").read_text()) - int(stat["inactive_file"])
                shares.append(used / limit)
    return shares


def read_gpu(bus_id: str) -> Gpu:
    """By its place on the bus, since NVML numbers GPUs in another order than CUDA."""
    if (nvml := _load_nvml()) is None:
        return Gpu(bus_id)

    def read(figure: Callable[[Any], Any]) -> Any:
        try:
            return figure(nvml.nvmlDeviceGetHandleByPciBusId(bus_id))
        except nvml.NVMLError:  # Under MIG, for one, there is no utilisation.
            return None

    memory = read(nvml.nvmlDeviceGetMemoryInfo)
    return Gpu(
        bus_id,
        read(lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
        memory and memory.used,
        memory and memory.total,
        read(lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)),
    )


@functools.cache
def _load_nvml() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
