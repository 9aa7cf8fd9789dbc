"""Where a benchmark's ranks run, and the commands that start them there."""

import contextlib
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from actorcomm.errors import InvalidArgument, count_of, require_choice
from actorcomm.transports.assembly import TRANSPORTS

LOOPBACK = "127.0.0.1"


class Site(NamedTuple):
    """One node. `prefix` goes before a command to run it on that node's host."""

    ranks: int
    address: str = LOOPBACK
    prefix: Sequence[str] = ()


@dataclass(frozen=True)
class Placement:
    sites: Sequence[Site]
    transport: str = "auto"
    interface: str = "lo"
    bits_per_second: float | None = None  # of each site's link, if that is shaped
    gpus: int = 0  # that the ranks take in turn; with none, the arrays are on the host

    @classmethod
    def on_loopback(cls, ranks: int, nodes: int, transport: str) -> Self:
        require_choice("--transport", transport, TRANSPORTS)
        if nodes > ranks:
            raise InvalidArgument(
                f"{nodes} nodes need at least {nodes} ranks; raise --ranks, which counts them all"
            )
        if nodes > 1 and transport == "shm":
            raise InvalidArgument("shared memory cannot join several nodes; use --transport auto")
        return cls([Site(len(range(node, ranks, nodes))) for node in range(nodes)], transport)

    @property
    def ranks(self) -> int:
        return sum(site.ranks for site in self.sites)

    @property
    def uses_tcp(self) -> bool:
        return self.transport == "tcp" or len(self.sites) > 1

    def __str__(self) -> str:
        if self.gpus:
            return f"{self.ranks} ranks on {count_of(self.gpus, 'GPU')}, NCCL"
        nodes = f" on {len(self.sites)} nodes" if len(self.sites) > 1 else ""
        shares = self.transport != "tcp" and any(site.ranks > 1 for site in self.sites)
        media = ["shared memory"] * shares + ["TCP"] * self.uses_tcp
        rate = f" at {self.bits_per_second / 1e9:g} Gbit/s" if self.bits_per_second else ""
        return f"{self.ranks} ranks{nodes}, {' and '.join(media) or 'alone'}{rate}"

    @contextlib.contextmanager
    def commands(self, script: Sequence[str], restarts: int = 0) -> Iterator[list[list[str]]]:
        """One `actorcomm run` for each site. They form one job while the block lasts."""
        with socket.socket() as reserved:
            # The kernel gives this port to nobody else, but the founder can still listen there.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((LOOPBACK, 0))
            founder = f"{self.sites[0].address}:{reserved.getsockname()[1]}"
            others = len(self.sites) - 1
            founding = [f"--listen={founder}", f"--start-ranks={self.ranks}"] if others else []
            roles = [founding, *[[f"--join={founder}"]] * others]
            run = [sys.executable, "-m", "actorcomm", "run", f"--restarts={restarts}"]
            yield [
                [*site.prefix, *run, f"--ranks={site.ranks}", *role, *script]
                for site, role in zip(self.sites, roles, strict=True)
            ]
