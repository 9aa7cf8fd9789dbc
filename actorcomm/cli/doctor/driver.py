"""The check of NVIDIA's driver. It asks libcuda, so it needs no Python package."""

import ctypes
import os
from collections.abc import Iterator

from actorcomm.cli.doctor.findings import Finding
from actorcomm.errors import ActorcommError, count_of

OLDEST_CUDA = 12
OLDEST_GPU_OF_CUDA_13 = (7, 5)

# From cuda.h.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def check_driver() -> Iterator[Finding]:
    """Its facts are the number of `gpus`, and the `newest_cuda` that all of them can run."""
    remedy = "if this machine has a GPU, install NVIDIA's driver, or pass the GPU to this container"
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        yield Finding("note", "driver", f"there is no NVIDIA driver ({error})", remedy)
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    choice = f"CUDA_VISIBLE_DEVICES is {'not set' if visible is None else repr(visible)}"
    if (status := cuda.cuInit(0)) == _STUB_LIBRARY:
        yield Finding("note", "driver", "libcuda is only the toolkit's stub, and no driver", remedy)
        return
    if status == _NO_DEVICE:
        remedy = remedy if visible is None else "unset CUDA_VISIBLE_DEVICES to use all GPUs"
        yield Finding("note", "driver", f"NVIDIA's driver shows no GPU; {choice}", remedy)
        return
    _check(cuda, "cuInit", status)
    major, minor = divmod(_ask(cuda, "cuDriverGetVersion") // 10, 100)
    gpus = [_describe(cuda, index) for index in range(_ask(cuda, "cuDeviceGetCount"))]
    has_old_gpu = any(gpu.facts["capability"] < OLDEST_GPU_OF_CUDA_13 for gpu in gpus)
    newest = min(major, 12 if has_old_gpu else 13)
    text = f"it supports CUDA {major}.{minor}, and shows {count_of(len(gpus), 'GPU')}; {choice}"
    facts = {"cuda": f"{major}.{minor}", "gpus": len(gpus), "newest_cuda": newest}
    if major < OLDEST_CUDA:
        remedy = f"update NVIDIA's driver to one for CUDA {OLDEST_CUDA} or later"
        yield Finding("problem", "driver", text, remedy, facts)
    else:
        yield Finding("ok", "driver", f"{text}; the extra cuda{newest} fits", facts=facts)
    yield from gpus


def _describe(cuda: ctypes.CDLL, index: int) -> Finding:
    device = _ask(cuda, "cuDeviceGet", index)
    buffer, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(cuda, "cuDeviceGetName", buffer, len(buffer) - 1, device)
    _call(cuda, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    major = _ask(cuda, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = _ask(cuda, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    name, gib = buffer.value.decode(errors="replace"), memory.value / 2**30
    text = f"cuda:{index} is {name}, with {gib:.1f} GiB and compute capability {major}.{minor}"
    facts = {"name": name, "memory_bytes": memory.value, "capability": (major, minor)}
    return Finding("ok", "GPU", text, facts=facts)


def _ask(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    """For a function that writes an int to its first argument."""
    answer = ctypes.c_int()
    _call(cuda, function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(cuda: ctypes.CDLL, function: str, *arguments: object) -> None:
    _check(cuda, function, getattr(cuda, function)(*arguments))


def _check(cuda: ctypes.CDLL, function: str, status: int) -> None:
    if status:
        meaning = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(meaning))
        said = (meaning.value or b"unknown").decode(errors="replace")
        raise ActorcommError(f"{function} failed with error {status}: {said}")
