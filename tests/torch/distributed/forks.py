"""Ranks as forks of one process, so that a test pays only once for importing torch."""

import contextlib
import datetime
import itertools
import multiprocessing
import os
import pickle
import time
from pathlib import Path

import torch
import torch.distributed as dist

import actorcomm.torch  # noqa: F401
from tests.jobs import PATIENCE_S

OURS = "actorcomm"
_stores = itertools.count()


def fork_ranks(function, size, *arguments, exit_codes=None):
    """What `function(rank, size, *arguments)` returns on each rank. Call it from a job of one."""
    number, context = next(_stores), multiprocessing.get_context("fork")

    torch.set_num_threads(1)  # A job of one gets all cores.

    def run(rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        Path(f"{number}-{rank}.fork").write_bytes(pickle.dumps(function(rank, size, *arguments)))

    processes = [context.Process(target=run, args=(rank,)) for rank in range(size)]
    deadline = time.monotonic() + PATIENCE_S - 10
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert codes == (exit_codes or [0] * size), f"{function.__name__} ended with {codes}"
    files = [Path(f"{number}-{rank}.fork") for rank in range(size)]
    return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


@contextlib.contextmanager
def world(backend, rank, size, **options):
    """On a new store in a file."""
    store = Path(f"{os.getppid()}-{next(_stores)}.store").absolute()
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()
