"""How a process comes by its ticket, whatever has started it.

Nodes that are embedded for a launcher's ranks last until those exit, as those of `actorcomm run`
do. So only the first `connect()` has to meet, and a later one goes on with the survivors.
"""

import atexit
import contextlib
import datetime
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from actorcomm.cluster.addresses import in_thread
from actorcomm.cluster.embedding import Dying, embedded
from actorcomm.cluster.environment import Ticket, find_ticket
from actorcomm.cluster.meetings.base import Meeting
from actorcomm.cluster.meetings.sockets import SocketMeeting
from actorcomm.cluster.meetings.store import Store, StoreMeeting
from actorcomm.cluster.placement import Placement, Way, find_placement
from actorcomm.errors import Disconnected, Unavailable
from actorcomm.rank.mpi_world import join_mpi_world

tickets_in_use: list[Ticket] = []  # by open connections

_embedding = threading.Lock()
_embedded: dict[Placement | None, Ticket] = {}  # None stands for the job of transport="mpi".
_until_exit = contextlib.ExitStack()


class Entrance(Protocol):
    async def prepare(self) -> None:
        """Do the waiting of `enter` beforehand, if that can be done without blocking the loop."""

    def enter(self) -> AbstractContextManager[Ticket | None]:
        """For the length of a connection. None in a job of one."""


class FromEnvironment:
    def __init__(self, transport: str, timeout: float) -> None:
        self._is_mpi, self._timeout = transport == "mpi", timeout

    async def prepare(self) -> None:
        placement = None if self._is_mpi or find_ticket() else find_placement()
        if placement is not None and placement.way is not Way.MPI:  # MPI wants the main thread.
            await in_thread(self._find)

    def enter(self) -> AbstractContextManager[Ticket | None]:
        return using(self._find())

    def _find(self) -> Ticket | None:
        if self._is_mpi:
            if (world := join_mpi_world()).size == 1:
                return None
            return _keep(None, lambda: embedded(world, is_fragile=True))
        if (ticket := find_ticket()) is not None or (placement := find_placement()) is None:
            return ticket
        return _keep(placement, lambda: _embed(placement, self._timeout))


@contextlib.contextmanager
def using(ticket: Ticket | None) -> Iterator[Ticket | None]:
    with contextlib.ExitStack() as stack:
        if ticket is not None:
            tickets_in_use.append(ticket)
            stack.callback(tickets_in_use.remove, ticket)
        yield ticket


def _keep(key: Placement | None, embed: Callable[[], AbstractContextManager[Ticket]]) -> Ticket:
    with _embedding:
        if key not in _embedded:
            _embedded[key] = _until_exit.enter_context(embed())
            at_childs_exit(_leave_nodes, priority=0)
        return _embedded[key]


def at_childs_exit(action: Callable[[], object], priority: int) -> None:
    """A child of multiprocessing may skip atexit. The highest priority goes first."""
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, action, exitpriority=priority)


@contextlib.contextmanager
def _embed(placement: Placement, timeout: float) -> Iterator[Ticket]:
    with contextlib.ExitStack() as stack:
        if placement.way is Way.MPI:
            _require_mpi()
            ticket = stack.enter_context(embedded(join_mpi_world()))
        else:
            with contextlib.closing(_open_meeting(placement, timeout)) as meeting:
                ticket = stack.enter_context(embedded(meeting))
        yield ticket


def _require_mpi() -> None:
    try:
        join_mpi_world()
    except Unavailable as error:
        raise Unavailable(
            "this mpiexec does not tell its ranks where to meet, so give them MASTER_ADDR and "
            f"MASTER_PORT. Without those they meet through MPI, but {error}"
        ) from None


def _open_meeting(placement: Placement, timeout: float) -> Meeting:
    rank, size, way, address, job = placement
    store = _call_agent(placement, timeout) if way is Way.AGENT else _find_groups_store(placement)
    if store is not None:
        return StoreMeeting(store, rank, size, timeout)
    return SocketMeeting(rank, size, timeout, address if way is Way.PORT else None, job)


def _call_agent(placement: Placement, timeout: float) -> Store:
    try:
        from torch.distributed import TCPStore

        limit = datetime.timedelta(seconds=timeout)
        store: Store = TCPStore(*placement.address, is_master=False, timeout=limit)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Disconnected(
            f"cannot reach torchrun's store at {placement.address} ({cause}). If torchrun has not "
            "started this process, unset TORCHELASTIC_USE_AGENT_STORE."
        ) from error
    return store


def _find_groups_store(placement: Placement) -> Store | None:
    """After `init_process_group`, it is that which holds MASTER_PORT."""
    torch = sys.modules.get("torch.distributed.distributed_c10d")
    if placement.way is not Way.PORT or torch is None or not torch.is_initialized():
        return None
    is_same_job = (torch.get_rank(), torch.get_world_size()) == (placement.rank, placement.size)
    return torch.group.WORLD.get_group_store() if is_same_job else None


@atexit.register  # On import, so that it runs after open connections have been left.
def _leave_nodes() -> None:
    with contextlib.suppress(Dying), _until_exit:
        if hasattr(sys, "last_value"):  # an uncaught exception
            raise Dying


def _forget_after_fork() -> None:
    global _embedding
    _embedding = threading.Lock()
    _embedded.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
