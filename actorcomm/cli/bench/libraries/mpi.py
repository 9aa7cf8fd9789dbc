"""MPI, through mpi4py's buffer calls."""

import contextlib
import sys
from collections.abc import Iterator

from mpi4py import MPI

from actorcomm.cli.bench.collectives import ROOT
from actorcomm.cli.bench.libraries.base import Library, Loop, Setting, loop_into, ping_pong
from actorcomm.cli.bench.work import Work


@contextlib.contextmanager
def start(setting: Setting) -> Iterator[Library]:
    world = MPI.COMM_WORLD
    if world.size != setting.ranks:
        sys.exit("this mpiexec does not belong to the MPI library that mpi4py loads")
    yield Library(MPI.get_vendor()[0], world.rank, world.Barrier, lambda work, _: _loop(work))


def _loop(work: Work) -> Loop:
    world, x, out = MPI.COMM_WORLD, work.x, work.out
    match work.name:
        case "all-reduce":
            source = MPI.IN_PLACE if work.in_place else x
            return loop_into(out, lambda: world.Allreduce(source, out))
        case "reduce":
            return loop_into(out, lambda: world.Reduce(x, out, MPI.SUM, ROOT))
        case "broadcast":
            buffer = x if world.rank == ROOT else out
            return loop_into(buffer, lambda: world.Bcast(buffer, ROOT))
        case "all-gather":
            return loop_into(out, lambda: world.Allgather(x, out))
        case "all-gather-list":
            counted = [out, [x.size] * world.size]
            return loop_into(out, lambda: world.Allgatherv(x, counted))
        case "reduce-scatter":
            return loop_into(out, lambda: world.Reduce_scatter_block(x, out))
        case "all-to-all":
            return loop_into(out, lambda: world.Alltoall(x, out))
        case "gather":
            return loop_into(out, lambda: world.Gather(x, out, ROOT))
        case "scatter":
            return loop_into(out, lambda: world.Scatter(x, out, ROOT))
        case "barrier":
            return loop_into(out, lambda: world.Barrier())
        case "send-recv":
            call = ping_pong(
                work.seat, lambda to: world.Send(x, to), lambda source: world.Recv(out, source)
            )
            return loop_into(out, call)
    raise NotImplementedError(work.name)
