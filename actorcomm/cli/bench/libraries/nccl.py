"""NCCL, through bare calls of CuPy's binding. It has only the all-reduce."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from actorcomm.arrays.devices import load_cupy
from actorcomm.cli.bench.crew import TIMEOUT_S
from actorcomm.cli.bench.libraries.base import Call, Library, Setting, loop_into
from actorcomm.cli.gpus import take_gpu
from actorcomm.transports.nccl import load_binding


@contextlib.contextmanager
def start(setting: Setting) -> Iterator[Library]:
    index, rank = take_gpu(setting.ranks, setting.gpus), int(os.environ["ACTORCOMM_RANK"])
    cupy, nccl = load_cupy(), load_binding()
    cupy.cuda.Device(index).use()
    unique_id = _agree_on_id(nccl, rank, Path(f"{setting.address}.nccl"))
    communicator = nccl.NcclCommunicator(setting.ranks, unique_id, rank)
    stream, token = cupy.cuda.Stream(non_blocking=True), cupy.zeros(1, np.float32)
    cupy.cuda.get_current_stream().synchronize()

    def summing(x: Any, out: Any) -> Call:
        arguments = x.data.ptr, out.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr

        def call() -> None:
            communicator.allReduce(*arguments)
            stream.synchronize()

        return call

    barrier = summing(token, token)
    try:
        yield Library("NCCL", rank, barrier, lambda w, _: loop_into(w.out, summing(w.x, w.out)))
    finally:
        communicator.abort()  # `destroy` would wait for a peer that has failed.


def _agree_on_id(nccl: Any, rank: int, path: Path) -> bytes:
    if rank == 0:
        draft = path.with_suffix(".draft")
        draft.write_bytes(nccl.get_unique_id())
        draft.rename(path)
    deadline = time.monotonic() + TIMEOUT_S
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.read_bytes()
