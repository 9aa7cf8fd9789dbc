"""Links to other ranks, which the node connects: pipes within a host, and TCP between hosts."""

import contextlib
import os
import select
import weakref
from collections.abc import Callable, Sequence, Set

from actorcomm.arrays.loops import PIPES_BYTES, Lane, Link
from actorcomm.transports.broker_client import BrokerClient
from actorcomm.transports.memory import MemoryFile

_TCP = "tcp"


class Opening:
    """A link on its way. `finish` it once it is readable, and `close` it in any case."""

    def __init__(
        self, broker: BrokerClient, name: str, caller: str = "", node: int = 0, tcp: bool = False
    ) -> None:
        """With a `caller`, dial that name at that node. Without one, accept the next call."""
        self._broker, self._caller, self._pipes = broker, caller, None
        if not caller:
            self._request = broker.accept(name)
        elif tcp:
            self._request = broker.dial(name, f"{caller} {_TCP}", node, tcp=True)
        else:
            self._pipes = broker.share(f"{name}<{caller}", MemoryFile())
            self._request = broker.dial(name, f"{caller} {name}<{caller}", node, tcp=False)
        self.fileno, self.close = self._request.fileno, self._request.close

    def finish(self) -> tuple[Link, str]:
        """The link, and who called."""
        connection, label = self._request.result()
        with connection:
            caller, _, pipes_name = label.partition(" ")
            if not self._caller and pipes_name != _TCP:
                self._pipes = self._broker.share(pipes_name)
                self._broker.drop(pipes_name)
            if self._pipes is None:
                return Link(connection.detach()), caller
            pipes = self._pipes.map_sparse(PIPES_BYTES)
            return Link(connection.detach(), pipes, bool(self._caller)), caller


class LaneLinks:
    """Implements `Links`. Each is opened when it is first needed, and the lower member dials."""

    def __init__(
        self,
        lane: Lane,
        broker: BrokerClient | None,
        name: str,
        place: int,
        nodes: Sequence[int],
        tcp_only: bool,
        on_open: Callable[[int, Link], None],
    ) -> None:
        self._lane, self._broker, self._name, self._on_open = lane, broker, name, on_open
        self._place, self._nodes, self._tcp_only = place, nodes, tcp_only
        self._links: dict[int, Link] = {}
        self._halted = os.eventfd(0, os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._halted).atexit = False

    @property
    def moved(self) -> int:
        return sum(link.moved for link in list(self._links.values()))

    @property
    def severed(self) -> list[int]:
        return [peer for peer, link in list(self._links.items()) if link.is_severed]

    def connect(self, peers: Set[int]) -> bool:
        if self._links.keys() >= peers:
            return True
        ready = select.poll()
        ready.register(self._halted, select.POLLIN)
        if ready.poll(0):
            return False
        with contextlib.ExitStack() as stack:
            openings: dict[int, tuple[int, Opening]] = {}
            for peer in peers - self._links.keys():
                opening = stack.enter_context(contextlib.closing(self._open(peer)))
                openings[opening.fileno()] = peer, opening
                ready.register(opening.fileno(), select.POLLIN)
            while openings:
                events = dict(ready.poll())
                if self._halted in events:
                    return False
                for fd in events:
                    ready.unregister(fd)
                    peer, opening = openings.pop(fd)
                    self._links[peer], _ = opening.finish()
                    self._on_open(peer, self._links[peer])
                    self._lane.attach(peer, self._links[peer])
        return True

    def halt(self) -> None:
        os.eventfd_write(self._halted, 1)

    def _open(self, peer: int) -> Opening:
        assert self._broker is not None
        me, nodes = self._place, self._nodes
        name = f"{self._name}/{min(me, peer)}-{max(me, peer)}"
        if peer < me:
            return Opening(self._broker, name)
        tcp = self._tcp_only or nodes[peer] != nodes[me]
        return Opening(self._broker, name, str(me), nodes[peer], tcp)
