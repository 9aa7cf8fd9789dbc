"""Gives nodes to ranks that another launcher has started.

The first of each run of consecutive ranks on a host starts a node, which adopts them. Each rank
calls its node for its ticket, and says goodbye at exit. To go without is to die, and ends the job.
"""

import atexit
import contextlib
import os
import secrets
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from actorcomm.cluster.addresses import LOOPBACK, is_wildcard, own_addresses, parse_address
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.listeners import BACKLOG, address_of, listen_for_nodes
from actorcomm.errors import Disconnected
from actorcomm.protocol.joining import Address

LISTEN_VARIABLE = "ACTORCOMM_LISTEN"
JOIN_TIMEOUT_S = 120.0  # for the nodes to start and find each other
GOODBYE = b"."

T = TypeVar("T")


class Bootstrap(Protocol):
    """What a launcher must offer, for as long as it takes to start the nodes."""

    @property
    def rank(self) -> int: ...

    def all_gather(self, value: bytes) -> list[bytes]: ...


class Charter(NamedTuple):
    """What an embedded node reads on its standard input."""

    secret: str
    first_rank: int
    pids: list[int]
    size: int  # of the job
    desk_fd: int  # where its ranks call
    gate_fd: int | None  # on the founder of several nodes
    founder: list[Address]  # on the others


class _Process(NamedTuple):
    host: str
    pid: int


class _Offer(NamedTuple):
    """From a rank that starts a node. The last two count on rank 0."""

    desk: str
    secret: str
    founder: list[Address]


class _Tie(NamedTuple):
    """What an adopted rank holds of its node."""

    pid: int
    connection: socket.socket
    lifeline: int  # the pipe by which it dies with the node


_ties: list[_Tie] = []


def embed(bootstrap: Bootstrap) -> Ticket:
    """All ranks call it, once. The nodes last until their ranks exit."""
    rank = bootstrap.rank
    processes = _gather(bootstrap, _Process(_name_host(), os.getpid()), _Process)
    hosts = [process.host for process in processes]
    runs = [list(run) for _, run in groupby(range(len(hosts)), hosts.__getitem__)]
    run = next(run for run in runs if rank in run)
    with contextlib.ExitStack() as stack:
        offer, desk, gate = _Offer("", "", []), None, None
        if rank == run[0]:
            offer = _Offer(f"\0actorcomm-{secrets.token_hex(12)}", secrets.token_hex(32), [])
            desk = stack.enter_context(_open_socket())
            desk.bind(offer.desk)
            desk.listen(BACKLOG)
        if rank == 0 and len(runs) > 1:
            gate = stack.enter_context(_open_gate())
            offer.founder.extend(_ways_to(gate))
        offers = _gather(bootstrap, offer, _Offer)
        if desk is not None:
            pids, founder = [processes[each].pid for each in run], offers[0].founder if rank else []
            fds = desk.fileno(), None if gate is None else gate.fileno()
            _start_node(Charter(offers[0].secret, rank, pids, len(hosts), *fds, founder))
    ticket = _await_adoption(offers[run[0]].desk)
    return replace(ticket, local_rank=hosts[:rank].count(hosts[rank]))


def _gather(bootstrap: Bootstrap, value: T, kind: type[T]) -> list[T]:
    values = bootstrap.all_gather(msgspec.msgpack.encode(value))
    return [msgspec.msgpack.decode(each, type=kind) for each in values]


def _name_host() -> str:
    """Equal for processes that can share a node: same kernel, loopback, process ids and user."""
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([socket.gethostname(), boot, *spaces, str(os.geteuid())])


def _open_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _open_gate() -> socket.socket:
    address = Address("", 0)
    if text := os.environ.get(LISTEN_VARIABLE):
        address = parse_address(LISTEN_VARIABLE, text, to_listen=True)
    return listen_for_nodes(address, None, lambda notice: print(notice, file=sys.stderr))


def _ways_to(gate: socket.socket) -> list[Address]:
    host, port = address_of(gate)
    hosts = (own_addresses() or [LOOPBACK]) if is_wildcard(host) else [host]
    return [Address(each, port) for each in hosts]


def _start_node(charter: Charter) -> None:
    """The command returns once the node runs by itself, as no child of this rank's."""
    path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    code = subprocess.run(
        [sys.executable, "-P", "-m", "actorcomm.node.embedded"],
        input=msgspec.msgpack.encode(charter),
        # It forks, so numpy must start no threads.
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        pass_fds=[fd for fd in (charter.desk_fd, charter.gate_fd) if fd is not None],
        start_new_session=True,
    ).returncode
    if code:
        raise Disconnected(f"this host's node could not start (code {code}); its error is above")


def _await_adoption(address: str) -> Ticket:
    connection = _open_socket()
    try:
        connection.settimeout(2 * JOIN_TIMEOUT_S)
        connection.connect(address)
        packet, pipes, _, _ = socket.recv_fds(connection, 4096, 1)
        ticket = msgspec.msgpack.decode(packet, type=Ticket)
    except (OSError, msgspec.DecodeError):
        connection.close()
        raise Disconnected(
            "this host's node did not start the job; its error is above. If the hosts cannot reach "
            f"rank 0's, set {LISTEN_VARIABLE} to an address of that host which they can."
        ) from None
    os.set_inheritable(pipes[0], False)
    _ties.append(_Tie(os.getpid(), connection, pipes[0]))
    return ticket


@atexit.register  # On import, so that it runs after open connections have been left.
def _say_goodbye() -> None:
    for tie in _ties:
        with tie.connection, contextlib.suppress(OSError):
            if tie.pid == os.getpid() and not hasattr(sys, "last_value"):  # an uncaught exception
                tie.connection.send(GOODBYE)
