"""Connecting ranks that share one of torch's stores, whatever has started them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from actorcomm.cluster.embedding import embedded
from actorcomm.cluster.environment import Ticket, find_ticket
from actorcomm.cluster.meetings.store import Store, StoreMeeting
from actorcomm.errors import InvalidArgument, require_count, require_number
from actorcomm.protocol.coordinator import MAX_RANKS
from actorcomm.rank.connect import Connection, connect
from actorcomm.rank.entrance import tickets_in_use, using


def connect_through_store(
    store: Store, rank: int, size: int, *, timeout: float, **connect_options: Any
) -> Connection:
    """As `connect()`, for the `size` ranks that share `store`. Entering blocks until all have come.

    If they are just the ranks of one `actorcomm run`, and have no other connection open, they use
    its nodes. Otherwise they embed their own, which end with the connection. Entering raises
    `Disconnected`, and names those that are missing, after `timeout` seconds.
    """
    if not require_count("rank", rank, 0) < require_count("size", size, 1) <= MAX_RANKS:
        raise InvalidArgument(
            f"rank must be below size, which is at most {MAX_RANKS}; got {rank} and {size}"
        )
    seconds = require_number("timeout", timeout, 0, above=True)
    if connect_options.get("transport") == "mpi":
        raise InvalidArgument('transport="mpi" takes its ranks from MPI; call connect() for it')
    connection = connect(**connect_options)
    connection._entrance = _ThroughStore(store, rank, size, seconds)
    return connection


class _ThroughStore:
    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout

    async def prepare(self) -> None:
        pass

    @contextlib.contextmanager
    def enter(self) -> Iterator[Ticket | None]:
        meeting = StoreMeeting(self._store, self._rank, self._size, self._timeout)
        with contextlib.ExitStack() as stack:
            with contextlib.closing(meeting):
                ticket = find_ticket()
                # All must choose alike, though a ticket may fit only some of them.
                jobs = set(meeting.all_gather(self._name_job(ticket)))
                if len(jobs) > 1 or jobs == {b""}:
                    ticket = stack.enter_context(embedded(meeting)) if self._size > 1 else None
            yield stack.enter_context(using(ticket))

    def _name_job(self, ticket: Ticket | None) -> bytes:
        """Empty unless the ticket is free, and for this rank of this many."""
        if ticket is None or ticket in tickets_in_use or ticket.member.rank != self._rank:
            return b""
        is_whole = os.environ.get("WORLD_SIZE") == str(self._size)
        return os.environb.get(b"TORCHELASTIC_RUN_ID", b"") if is_whole else b""
