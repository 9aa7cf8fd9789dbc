"""The checks of the GPUs: the driver, then CuPy, then NCCL. Each needs the one before."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator, Sequence
from typing import Any

import actorcomm as ac
from actorcomm.arrays.devices import count_gpus, load_cupy, this_rank
from actorcomm.cli.doctor import trial
from actorcomm.cli.doctor.driver import OLDEST_CUDA, check_driver
from actorcomm.cli.doctor.findings import Finding, Level, fact
from actorcomm.cli.doctor.isolation import isolate
from actorcomm.cli.gpus import describe_sharing, take_gpu
from actorcomm.errors import Unavailable, count_of, install_command
from actorcomm.transports.nccl import load_binding

_NCCL_REMEDY = "run a job with NCCL_DEBUG=INFO for NCCL's own account"


def examine() -> Iterator[Finding]:
    remedy = "see whether `nvidia-smi` works; a driver that was just updated needs a reboot"
    yield from (driver := isolate("driver", remedy, check_driver))
    has_gpu, wheels = bool(fact(driver, "gpus", 0)), find_cupy_wheels()
    level: Level = "problem" if has_gpu else "note"
    install = advise_install(wheels, fact(driver, "newest_cuda", None))
    if len(wheels) > 1:
        yield Finding(level, "CuPy", f"{' and '.join(wheels)} overwrite each other", install)
    if importlib.util.find_spec("cupy") is None:
        yield Finding(level, "CuPy", "it is not installed, and GPU arrays need it", install)
        return
    yield from (cupy := isolate("CuPy", install, check_cupy, has_gpu, install, level=level))
    gpus = fact(cupy, "gpus", 0)
    for index in range(gpus):
        remedy = f"see in `nvidia-smi` that this GPU is free; if a library is missing, {install}"
        yield from isolate(f"cuda:{index}", remedy, check_cuda_kernels, index)
    if gpus and fact(cupy, "nccl", None):
        yield from _try_nccl(gpus)


def find_cupy_wheels() -> list[str]:
    names = {str(each.name).lower() for each in importlib.metadata.distributions()}
    pattern = r"(amd-)?cupy(-cuda\d+x?|-rocm[\d-]+)?"
    return sorted(name for name in names if re.fullmatch(pattern, name.replace("_", "-")))


def advise_install(wheels: Sequence[str], newest_cuda: int | None) -> str:
    """It keeps to the CUDA of a wheel that fits, since a second wheel would break both."""
    if newest_cuda is None and not wheels:
        return f"run {install_command('cuda12')}, or the extra cuda13 for CUDA 13"
    newest = max(newest_cuda or 13, OLDEST_CUDA)
    for cuda in range(OLDEST_CUDA, newest + 1):
        if list(wheels) == [f"cupy-cuda{cuda}x"]:
            return f"run {install_command(f'cuda{cuda}')}"
    clear = f"`pip uninstall {' '.join(wheels)}`, then " if wheels else ""
    return f"run {clear}{install_command(f'cuda{newest if newest_cuda else OLDEST_CUDA}')}"


def check_cupy(has_gpu: bool, install: str) -> Iterator[Finding]:
    cupy = load_cupy()
    # Where the driver has a GPU, CuPy's error is the reason why it sees none.
    gpus = cupy.cuda.runtime.getDeviceCount() if has_gpu else count_gpus()
    text = f"version {cupy.__version__} sees {count_of(gpus, 'GPU')}"
    yield Finding("ok", "CuPy", text, facts={"cupy": cupy.__version__, "gpus": gpus})
    try:
        code = load_binding().get_version()
    except Unavailable as error:
        cause = str(error).partition(". Run ")[0]
        yield Finding("problem" if gpus else "note", "NCCL", cause, install)
    else:
        version = f"{code // 10_000}.{code // 100 % 100}.{code % 100}"
        yield Finding("ok", "NCCL", f"version {version} loads", facts={"nccl": version})


def check_cuda_kernels(index: int) -> Iterator[Finding]:
    this_rank.assign(f"cuda:{index}", local_rank=0)
    gpu = this_rank.require()
    with gpu.current():
        trial.check_kernels(gpu.cupy.asarray, _fetch)
    yield Finding("ok", f"cuda:{index}", "our kernels compile, and agree with numpy")


def _try_nccl(gpus: int) -> Iterator[Finding]:
    ranks = max(2, gpus)
    # NCCL does not promise that ranks can share a GPU, so a failure of that breaks nothing.
    level: Level = "problem" if gpus > 1 else "note"
    yield from isolate("NCCL", _NCCL_REMEDY, check_nccl, ranks, gpus, ranks=ranks, level=level)
    if sharing := describe_sharing(ranks, gpus):
        remedy = "give each rank of a real job a GPU of its own"
        yield Finding("note", "NCCL", f"in that check, {sharing}", remedy)


def check_nccl(ranks: int, gpus: int) -> Iterator[Finding]:
    index, cupy = take_gpu(ranks, gpus), load_cupy()
    with cupy.cuda.Device(index), ac.connect(device=index) as comm:
        if (algorithm := trial.check_all_reduce(comm, cupy.asarray, _fetch)) != "nccl":
            raise ac.ActorcommError(f"an all-reduce of GPU arrays ran as {algorithm!r} instead")
        if comm.rank == comm.leader:
            text = f"an all-reduce on {ranks} ranks and {count_of(gpus, 'GPU')} is right"
            yield Finding("ok", "NCCL", text)


def _fetch(array: Any) -> Any:
    return array.get()
