"""`connect()`: joining the job, and leaving it however the block ends."""

import asyncio
import atexit
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from actorcomm._support import require_support
from actorcomm.actors.platform import Platform, this_thread
from actorcomm.arrays.device_names import parse_device
from actorcomm.arrays.loops import HOW_TO_BUILD, IS_NATIVE, NOT_BUILT
from actorcomm.cluster.log_pipe import send_records_to_node
from actorcomm.comm.operation import Operation
from actorcomm.comm.termination import die_on_sigterm
from actorcomm.errors import (
    Disconnected,
    InvalidArgument,
    Unavailable,
    require_choice,
    require_number,
)
from actorcomm.protocol.messages import OnFailure, Terms
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.entrance import Entrance, FromEnvironment
from actorcomm.rank.restoring import restoring
from actorcomm.rank.section import find_section
from actorcomm.rank.tree import RankTree, Settings
from actorcomm.rank.venue import ProcessVenue, Venue, assigned_venue
from actorcomm.storage import as_folder
from actorcomm.transports.assembly import TRANSPORTS

SHORTEST_TIMEOUT_S = 0.1

_open: dict["Connection", Platform] = {}


def connect(
    *,
    on_failure: OnFailure | None = None,
    transport: str | None = None,
    failure_timeout: float | None = None,
    op_timeout: float | None = None,
    device: str | int | None = None,
    restore: str | os.PathLike[str] | None = None,
) -> "Connection":
    """Join the job that started this process, or be a job of one. Use `with` or `async with`.

    The job is that of `actorcomm run`, of torchrun or its variables, of mpiexec, or of srun. Under
    all but the first, connecting waits for all ranks, for `op_timeout` seconds at most.
    After a rank is lost, operations raise `MembershipChanged` until `sync`. With
    `on_failure="shrink"`, those that still have a meaning finish over the survivors instead.
    GPU arrays travel over NCCL, and others over shared memory within a node and TCP between nodes,
    unless `transport` is "shm", "tcp", "nccl", "gloo" or "mpi". A node's ranks take its GPUs in
    turn, unless `device` names this one's, as "cuda:1" or "cpu".
    A rank is removed when it is frozen for `failure_timeout` seconds, or keeps an operation
    waiting for `op_timeout` seconds.
    `restore` is a folder that `checkpoint()` has saved to, or one checkpoint in it. Connecting then
    waits for all ranks, which take the newest one that is whole, or all raise `CheckpointError`.
    What is left out comes from the `[rank]` section of the node's file, or else is "raise",
    "auto", 5 and 1800.
    """
    section = find_section()
    on_failure = section.choose("on_failure", on_failure)
    transport = section.choose("transport", transport)
    require_choice("on_failure", on_failure, ("raise", "shrink"))
    require_choice("transport", transport, TRANSPORTS)
    if assigned_venue.get() is None:
        require_support()
        if transport == "shm" and not IS_NATIVE:
            raise Unavailable(f'{NOT_BUILT}, which transport="shm" needs; {HOW_TO_BUILD}')
    timeouts = {"failure_timeout": failure_timeout, "op_timeout": op_timeout}
    # An infinite wait is cut to the longest that every timer underneath can hold: 23 days.
    failure_limit, op_limit = (
        min(require_number(key, section.choose(key, given), SHORTEST_TIMEOUT_S), 2e6)
        for key, given in timeouts.items()
    )
    named = None if device is None else parse_device("device", device)
    terms = Terms(on_failure, transport, IS_NATIVE)
    settings = Settings(terms, failure_limit, op_limit, section)
    return Connection(settings, named, None if restore is None else as_folder("restore", restore))


class Connection:
    """For `with` or `async with`, which gives the `Communicator`. Leaving waits for this rank's
    pending operations, unless an exception is the reason."""

    def __init__(self, settings: Settings, device: str | None, restore: Path | None) -> None:
        self._settings, self._device, self._restore = settings, device, restore
        self._entrance: Entrance = FromEnvironment(settings.terms.transport, settings.op_timeout)
        self._tree: RankTree | None = None
        self._held = contextlib.ExitStack()  # what goes when the tree has stopped

    if not TYPE_CHECKING:  # A type checker would then allow any attribute.

        def __getattr__(self, name: str) -> object:
            raise AttributeError(
                f"the result of connect() has no attribute {name!r}. To get the communicator, "
                "write `with ac.connect() as comm:`"
            )

    def __enter__(self) -> Communicator:
        tree = self._begin()
        try:
            this_thread.platform.wait_for(tree.joined)
            tree.joined.result()
            if restore := self._start_restoring(tree):
                restore.wait()
        except BaseException as error:  # The node may have let this rank in, and must hear of it.
            self.__exit__(None, error, None)
            raise
        return Communicator(tree)

    async def __aenter__(self) -> Communicator:
        loop = this_thread.platform.running_loop()
        if assigned_venue.get() is None:
            await self._entrance.prepare()
        tree = self._begin()
        try:
            await asyncio.wrap_future(tree.joined, loop=loop)
            if restore := self._start_restoring(tree):
                await restore
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise
        return Communicator(tree)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if (tree := self._tree) is not None:
            with self._closing(tree):
                tree.leave(_as_failure(error))
                this_thread.platform.wait_for(tree.left)
                tree.left.result()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if (tree := self._tree) is not None:
            with self._closing(tree):
                tree.leave(_as_failure(error))
                await asyncio.shield(asyncio.wrap_future(tree.left))

    @contextlib.contextmanager
    def _closing(self, tree: RankTree) -> Iterator[None]:
        try:
            yield
        except BaseException as interruption:
            # Give up the pending operations, but let peers finish with this rank's buffers.
            tree.leave(interruption)
            this_thread.platform.wait_for(tree.left)
            raise
        finally:
            self._end(tree)

    def _begin(self) -> RankTree:
        if self._tree is not None:
            raise InvalidArgument("this connect() is already open; share its communicator")
        send_records_to_node()
        with contextlib.ExitStack() as stack:
            venue: Venue | None = assigned_venue.get()
            if venue is None:
                ticket = stack.enter_context(self._entrance.enter())
                if not IS_NATIVE and (ticket is None or ticket.local_rank == 0):
                    slower = "so it runs on numpy and sockets, which is slower"
                    warnings.warn(
                        f"{NOT_BUILT}, {slower}; {HOW_TO_BUILD}", RuntimeWarning, stacklevel=3
                    )
                venue = ProcessVenue(ticket, self._settings.op_timeout)
            venue.take_device(self._device)
            self._tree = RankTree(venue, self._settings)
            self._held = stack.pop_all()
        _open[self] = this_thread.platform
        return self._tree

    def _start_restoring(self, tree: RankTree) -> Operation[None] | None:
        if self._restore is None or tree.welcome.late:
            return None
        return tree.engine.job.submit(restoring(tree.engine, tree.holdings, self._restore))

    def _end(self, tree: RankTree) -> None:
        self._tree = None
        _open.pop(self, None)
        with self._held:
            tree.stop()
            die_on_sigterm()

    def _forsake(self) -> None:
        tree, self._tree = self._tree, None
        if tree is not None and tree.joined.done() and not tree.joined.exception():
            tree.forsake(
                Disconnected(
                    "a forked child cannot use its parent's communicator; "
                    "make the call in the rank's own process"
                )
            )


def _as_failure(error: BaseException | None) -> BaseException | None:
    is_success = isinstance(error, SystemExit) and error.code in (None, 0)
    return None if is_success or isinstance(error, GeneratorExit) else error


def leave_open_connections(error: BaseException | None) -> None:
    """At the end of a process, real or simulated."""
    for connection, platform in list(_open.items()):
        if platform is this_thread.platform:
            connection.__exit__(None, error, None)


@atexit.register
def _leave_at_exit() -> None:
    leave_open_connections(getattr(sys, "last_value", None))


def _forsake_after_fork() -> None:
    while _open:
        _open.popitem()[0]._forsake()


os.register_at_fork(after_in_child=_forsake_after_fork)
