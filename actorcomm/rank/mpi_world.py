"""A process's part in a job that mpiexec or srun has started. It lasts until the process exits."""

import atexit
import functools
import os
import sys
import time
from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from actorcomm.cluster.placement import find_other_launcher
from actorcomm.errors import Disconnected, Unavailable
from actorcomm.transports.mpi import Mpi, load_mpi

LAST_WORDS_S = 1.0  # for every rank's traceback to get out, before an abort ends them all
_COMMAND = "`mpiexec -n N python SCRIPT`"
_OWN_PID = os.getpid()  # A forked child must not abort its parent's job.


class MpiWorld:
    def __init__(self) -> None:
        if "ACTORCOMM_NODE" in os.environ:
            raise Unavailable(
                'transport="mpi" needs ranks that share an MPI world, which those of '
                f"`actorcomm run` do not. Start the job with {_COMMAND}."
            )
        world = load_mpi().COMM_WORLD
        if world.size == 1 and (setting := find_other_launcher()):
            raise Disconnected(
                f"{setting} says that a launcher started several processes, but MPI sees only this "
                f"one. Use {_COMMAND} with the mpiexec of the MPI library that mpi4py loads, or "
                "give srun its --mpi option."
            )
        self.rank: int = world.rank
        self.size: int = world.size
        self.hub_hosts: Sequence[str] = ()
        self._world: Any = world.Dup()
        self.library = Mpi(self._world)

    def all_gather(self, value: bytes) -> list[bytes]:
        """Not by mpi4py's `allgather`, which would unpickle what arrives."""
        lengths = array("i", [0] * self.size)
        self._world.Allgather(array("i", [len(value)]), lengths)
        joined = bytearray(sum(lengths))
        self._world.Allgatherv(value, (joined, list(lengths)))
        return [bytes(joined[a:b]) for a, b in pairwise(accumulate(lengths, initial=0))]


@functools.cache
def join_mpi_world() -> MpiWorld:
    return MpiWorld()


@atexit.register  # On import, so that it runs after open connections have been left.
def _abort_after_exception() -> None:
    """MPI_Finalize would wait for ranks that may be waiting for this one, even in connect()."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _OWN_PID or not hasattr(sys, "last_value"):
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(sys.last_value)
        time.sleep(LAST_WORDS_S)
