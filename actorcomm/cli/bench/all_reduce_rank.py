"""One rank of `actorcomm bench all-reduce`, for any of the libraries."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import actorcomm as ac
from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.crew import Line


class Library(NamedTuple):
    name: str
    rank: int
    barrier: Callable[[], object]
    repeat: Callable[[Array, Array, int], None]  # sums the first into the second, so many times


@contextlib.contextmanager
def actorcomm(ranks: int, address: str) -> Iterator[Library]:
    with ac.connect() as comm:

        def repeat(x: Array, out: Array, times: int) -> None:
            for _ in range(times):
                comm.all_reduce(x, out=out).wait()

        yield Library("actorcomm", comm.rank, lambda: comm.barrier().wait(), repeat)


@contextlib.contextmanager
def mpi(ranks: int, address: str) -> Iterator[Library]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != ranks:
        sys.exit("this mpiexec does not belong to the MPI library that mpi4py loads")

    def repeat(x: Array, out: Array, times: int) -> None:
        source = MPI.IN_PLACE if out is x else x
        for _ in range(times):
            world.Allreduce(source, out)

    yield Library(MPI.get_vendor()[0], world.rank, world.Barrier, repeat)


@contextlib.contextmanager
def gloo(ranks: int, address: str) -> Iterator[Library]:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["ACTORCOMM_RANK"])
    dist.init_process_group("gloo", f"file://{address}.gloo", rank=rank, world_size=ranks)

    def repeat(x: Array, out: Array, times: int) -> None:
        source, target = torch.from_numpy(x), torch.from_numpy(out)
        for _ in range(times):
            if out is not x:  # Gloo reduces only in place.
                target.copy_(source)
            dist.all_reduce(target)

    yield Library("Gloo", rank, dist.barrier, repeat)
    dist.destroy_process_group()


def measure(library: Library, ranks: int, arrays: list[Array], times: int) -> tuple[float, bool]:
    """Seconds per call, and whether the results were right."""
    pattern, x, out = arrays
    np.add(pattern, library.rank, out=x)
    library.barrier()
    began = time.perf_counter()
    library.repeat(x, out, times)
    seconds = (time.perf_counter() - began) / times
    library.barrier()
    if out is x:  # Repeated sums have overflowed, so one more call is what gets checked.
        np.add(pattern, library.rank, out=x)
        library.repeat(x, out, 1)
    out -= ranks * (ranks - 1) // 2
    out /= ranks
    return seconds, bool(np.array_equal(out, pattern))


def main(which: str, ranks: int, address: str) -> None:
    with {"actorcomm": actorcomm, "mpi": mpi, "gloo": gloo}[which](ranks, address) as library:
        line = Line.to_benchmark(address)
        line.send(name=library.name)
        pattern = x = other = np.empty(0, np.float32)
        for order in line:
            if pattern.nbytes != order["nbytes"]:
                pattern = np.resize(np.arange(1021, dtype=np.float32), order["nbytes"] // 4)
                x, other = pattern.copy(), pattern.copy()
            arrays = [pattern, x, x if order["in_place"] else other]
            seconds, correct = measure(library, ranks, arrays, order["times"])
            line.send(seconds=seconds, correct=correct)
        line.close()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
