"""Gives processes the double of CuPy and NCCL in place of the real ones."""

import os
from pathlib import Path

from tests.jobs import SEARCH_PATH

HERE = Path(__file__).parent


def gpus(count, folder):
    """The environment of a host with that many GPUs. Processes that meet share the folder."""
    return {
        "PYTHONPATH": os.pathsep.join([str(HERE / "gpu"), SEARCH_PATH]),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "CUPY_DOUBLE_DEVICES": str(count),
        "CUPY_DOUBLE_FOLDER": str(Path(folder).absolute() / "cupy-double"),
        "CUPY_DOUBLE_KERNELS": str(HERE / "__pycache__" / "kernels"),
    }


def misuses(folder):
    """What processes did that real hardware would punish, even if they caught the exception."""
    log = Path(folder) / "cupy-double" / "misuses"
    return log.read_text().splitlines() if log.exists() else []
