"""Gives nodes to ranks that another launcher has started.

The first of each run of consecutive ranks on a host starts a node, which adopts them. Each rank
calls its node for its ticket, and says goodbye when it has done. To go without is to die.

The secret never passes through the launcher. A node hands it only to processes of its own user,
and the nodes of several hosts each read the user's.
"""

import contextlib
import fcntl
import hashlib
import hmac
import os
import secrets
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from actorcomm.cluster.addresses import LOOPBACK, is_wildcard, own_addresses, parse_address
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.listeners import BACKLOG, address_of, listen_for_nodes
from actorcomm.cluster.meetings.base import decode, encode
from actorcomm.cluster.secret import SECRET_REMEDY, find_secret
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.joining import Address

LISTEN_VARIABLE = "ACTORCOMM_LISTEN"
JOIN_TIMEOUT_S = 120.0  # for the nodes to start and find each other
PARTING_S = 10.0  # for a node to leave the job, once its last rank has said goodbye
GOODBYE = b"."

T = TypeVar("T")


class Dying(Exception):
    """Leaves `embedded` without a goodbye, so that the process's exit counts as a death."""


class Bootstrap(Protocol):
    """What a launcher must offer, for as long as it takes to start the nodes."""

    @property
    def rank(self) -> int: ...

    @property
    def hub_hosts(self) -> Sequence[str]:
        """Those by which this rank is known to reach rank 0's host, if any."""

    def all_gather(self, value: bytes) -> list[bytes]: ...


class Charter(NamedTuple):
    """What an embedded node reads on its standard input."""

    secret: str
    first_rank: int
    pids: list[int]
    size: int  # of the job
    is_fragile: bool  # whether one rank's death ends the job
    desk_fd: int  # where its ranks call
    gate_fd: int | None  # on the founder of several nodes
    founder: list[Address]  # on the others


class _Process(NamedTuple):
    host: bytes
    pid: int
    salt: bytes


class _Offer(NamedTuple):
    """From a rank that starts a node."""

    desk: str = ""
    hostname: str = ""
    seal: bytes = b""  # shows whether two secrets differ, and is too short to confirm a guess
    founder: tuple[Address, ...] = ()  # from rank 0
    trouble: str = ""


@contextlib.contextmanager
def embedded(bootstrap: Bootstrap, *, is_fragile: bool = False) -> Iterator[Ticket]:
    """All ranks enter it together. A node ends once all its ranks have left the block, or died."""
    rank = bootstrap.rank
    processes = _gather(bootstrap, _Process(_name_host(), os.getpid(), os.urandom(4)), _Process)
    hosts = [process.host for process in processes]
    runs = [list(run) for _, run in groupby(range(len(hosts)), hosts.__getitem__)]
    run = next(run for run in runs if rank in run)
    with contextlib.ExitStack() as stack:
        offer, desk, gate, secret = _Offer(), None, None, ""
        if rank == run[0]:
            offer = _Offer(f"\0actorcomm-{secrets.token_hex(12)}", socket.gethostname())
            desk = stack.enter_context(_open_socket())
            desk.bind(offer.desk)
            desk.listen(BACKLOG)
            try:
                secret = _choose_secret(is_shared=len(runs) > 1)
                if len(runs) > 1:
                    offer = offer._replace(seal=_seal(secret, processes[0].salt))
                if rank == 0 and len(runs) > 1:
                    gate = stack.enter_context(_open_gate())
                    offer = offer._replace(founder=_ways_to(gate))
            except InvalidArgument as error:
                offer = offer._replace(trouble=str(error))
        offers = _gather(bootstrap, offer, _Offer)
        _check_offers({each[0]: offers[each[0]] for each in runs})
        if desk is not None:
            pids = [processes[each].pid for each in run]
            founder = _find_founder(offers[0].founder, bootstrap.hub_hosts) if rank else []
            fds = desk.fileno(), None if gate is None else gate.fileno()
            _start_node(Charter(secret, rank, pids, len(hosts), is_fragile, *fds, founder))
    with _adopted(offers[run[0]].desk) as ticket:
        yield replace(ticket, local_rank=hosts[:rank].count(hosts[rank]))


def peer_of(connection: socket.socket) -> int | None:
    """The process at the other end of a Unix socket, if it is this user's."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid if uid == os.geteuid() else None


def _gather(bootstrap: Bootstrap, value: T, kind: type[T]) -> list[T]:
    return [decode(each, kind) for each in bootstrap.all_gather(encode(value))]


def _name_host() -> bytes:
    """Equal for processes that can share a node: same kernel, loopback, process ids and user."""
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    name = " ".join([socket.gethostname(), boot, *spaces, str(os.geteuid())])
    return hashlib.sha256(os.fsencode(name)).digest()[:8]


def _choose_secret(is_shared: bool) -> str:
    try:
        return find_secret()  # With it, `actorcomm status` finds the job.
    except InvalidArgument:
        if is_shared:
            raise
        return secrets.token_hex(32)


def _seal(secret: str, salt: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), b"actorcomm seal " + salt, "sha256")[:2]


def _check_offers(offers: dict[int, _Offer]) -> None:
    for rank, offer in offers.items():
        if offer.trouble:
            raise Disconnected(f"rank {rank} on {offer.hostname} has no node: {offer.trouble}")
    for rank, offer in offers.items():
        if offer.seal != offers[0].seal:
            raise Disconnected(
                f"rank {rank} on {offer.hostname} has another secret than rank 0 on "
                f"{offers[0].hostname}; {SECRET_REMEDY}"
            )


def _open_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _open_gate() -> socket.socket:
    address = Address("", 0)
    if text := os.environ.get(LISTEN_VARIABLE):
        address = parse_address(LISTEN_VARIABLE, text, to_listen=True, default_port=0)
    return listen_for_nodes(address, None, lambda notice: print(notice, file=sys.stderr))


def _ways_to(gate: socket.socket) -> tuple[Address, ...]:
    """An empty host stands for any by which a rank has reached this one."""
    host, port = address_of(gate)
    hosts = ["", *(own_addresses() or [LOOPBACK])] if is_wildcard(host) else [host]
    return tuple(Address(each, port) for each in hosts)


def _find_founder(ways: Sequence[Address], hub_hosts: Sequence[str]) -> list[Address]:
    found = (
        way._replace(host=host) for way in ways for host in ([way.host] if way.host else hub_hosts)
    )
    return list(dict.fromkeys(found))


def _start_node(charter: Charter) -> None:
    """The command returns once the node runs by itself, as no child of this rank's."""
    path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    code = subprocess.run(
        [sys.executable, "-P", "-m", "actorcomm.node.embedded"],
        input=encode(charter),
        # It forks, so numpy must start no threads.
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        pass_fds=[fd for fd in (charter.desk_fd, charter.gate_fd) if fd is not None],
        start_new_session=True,
    ).returncode
    if code:
        raise Disconnected(f"this host's node could not start (code {code}); its error is above")


@contextlib.contextmanager
def _adopted(desk: str) -> Iterator[Ticket]:
    with _open_socket() as connection:
        try:
            connection.settimeout(2 * JOIN_TIMEOUT_S)
            connection.connect(desk)
            if peer_of(connection) is None:
                raise Disconnected("another user's process has posed as this host's node")
            packet, pipes, _, _ = socket.recv_fds(connection, 4096, 1)
            ticket = msgspec.msgpack.decode(packet, type=Ticket)
        except (OSError, msgspec.DecodeError):
            raise Disconnected(
                "this host's node did not start the job; its error is above. If the hosts cannot "
                f"reach rank 0's, set {LISTEN_VARIABLE} to an address of that host which they can."
            ) from None
        [lifeline], pid = pipes, os.getpid()  # By that pipe, this rank dies with the node.
        os.set_inheritable(lifeline, False)
        is_dying = False
        try:
            yield ticket
        except Dying:
            is_dying = True
            raise
        finally:
            if pid == os.getpid() and not is_dying:  # A forked child has no say.
                fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)
                _say_goodbye(connection)
            os.close(lifeline)


def _say_goodbye(connection: socket.socket) -> None:
    """The last rank waits for the node to end, since a launcher may kill what outlives its ranks.

    To the other hosts that would be a lost node, and could cost them their quorum.
    """
    with contextlib.suppress(OSError):
        connection.settimeout(PARTING_S)
        connection.send(GOODBYE)
        connection.recv(1)
