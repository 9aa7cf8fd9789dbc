"""The devices that the environment describes, and the records that tests read."""

import functools
import itertools
import os
import threading
from collections import Counter
from pathlib import Path

FOLDER = Path(os.environ["CUPY_DOUBLE_FOLDER"])
FOLDER.mkdir(parents=True, exist_ok=True)
MEMORY_BYTES = 8 << 30

INVALID_VALUE, NO_DRIVER, NO_DEVICE, INVALID_DEVICE, INVALID_HANDLE = 1, 35, 100, 101, 400
NOT_READY, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS = 600, 700, 716
_ERRORS = {
    INVALID_VALUE: "cudaErrorInvalidValue: invalid argument",
    NO_DRIVER: "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA "
    "runtime version",
    NO_DEVICE: "cudaErrorNoDevice: no CUDA-capable device is detected",
    INVALID_DEVICE: "cudaErrorInvalidDevice: invalid device ordinal",
    INVALID_HANDLE: "cudaErrorInvalidResourceHandle: invalid resource handle",
    ILLEGAL_ADDRESS: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    MISALIGNED_ADDRESS: "cudaErrorMisalignedAddress: misaligned address",
}

traffic = Counter(to_host=0, to_device=0)
contexts = set()  # From CUDA 12 on, to choose a device makes one there.
_thread = threading.local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS.get(status, f"CUDA error {status}"))
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def record_misuse(text, log=str(FOLDER / "misuses"), os=os):
    """The defaults keep it working while the interpreter exits."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(descriptor, f"process {os.getpid()}: {text}\n".encode())
    os.close(descriptor)


def misuse(text, status=ILLEGAL_ADDRESS, kind=CUDARuntimeError):
    """Records it, and returns the error to raise."""
    record_misuse(text)
    error = kind(status)
    error.args = (f"{error} [{text}]",)
    return error


def installed():
    return int(os.environ["CUPY_DOUBLE_DEVICES"])


@functools.cache
def visible():
    """The host's numbers for this process's devices. As in CUDA, the first use settles them."""
    if not installed():
        raise CUDARuntimeError(NO_DRIVER)
    known = [str(number) for number in range(installed())]
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(known)).split(",")
    numbers = [int(name) for name in itertools.takewhile(known.__contains__, map(str.strip, named))]
    if not numbers:
        raise CUDARuntimeError(NO_DEVICE)
    return numbers


def checked(device):
    if not 0 <= device < len(visible()):
        raise CUDARuntimeError(INVALID_DEVICE)
    return device


def current_device():
    return checked(getattr(_thread, "device", 0))


def has_device():
    return hasattr(_thread, "device")


def set_device(device):
    _thread.device = checked(device)
    contexts.add(device)


def bus_number(device):
    return 0x10 + visible()[checked(device)]


def bus_id(device):
    return f"0000:{bus_number(device):02X}:00.0"
