"""Runs the GPU tests on real GPUs, however few there are."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from tests.jobs import ROOT

ON_THIS_HOST = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


@functools.cache
def count_gpus():
    script = "from actorcomm.arrays.devices import count_gpus; print(count_gpus())"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def environment(wanted):
    found = count_gpus()
    assert found, "these tests need a GPU and CuPy; see what `actorcomm doctor` says"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    plain = ON_THIS_HOST | {"PYTHONPATH": path}
    return plain if found >= wanted else sharing(plain, found)


def sharing(environment, count):
    """The same, for more ranks than the `count` GPUs that it has."""
    path = os.pathsep.join([str(Path(__file__).parent / "sharing"), environment["PYTHONPATH"]])
    return environment | {"PYTHONPATH": path, "SHARED_GPUS": str(count)}
