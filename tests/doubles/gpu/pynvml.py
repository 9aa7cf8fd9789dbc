"""The few calls of nvidia-ml-py that statistics make."""

import os
from types import SimpleNamespace

NVML_TEMPERATURE_GPU = 0

_is_ready = False


class NVMLError(Exception):
    pass


def nvmlInit():
    global _is_ready
    _is_ready = True


def nvmlDeviceGetHandleByPciBusId(bus_id):
    if not _is_ready:
        raise NVMLError("Uninitialized")
    return SimpleNamespace(bus_id=bus_id.encode())


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=80 << 30, used=20 << 30, free=60 << 30)


def nvmlDeviceGetUtilizationRates(handle):
    if os.environ.get("PYNVML_DOUBLE_LACKS") == "utilisation":
        raise NVMLError("Not Supported")
    return SimpleNamespace(gpu=42, memory=7)


def nvmlDeviceGetTemperature(handle, sensor):
    assert sensor == NVML_TEMPERATURE_GPU
    return 61
