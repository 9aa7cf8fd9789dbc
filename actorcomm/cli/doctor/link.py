"""The check of the links to a node. It only inquires, which the node's job never hears of."""

import asyncio
import socket
import statistics
import time
from collections.abc import Generator, Iterator

from actorcomm.cli.doctor.findings import Finding
from actorcomm.cli.doctor.isolation import isolate
from actorcomm.cluster.addresses import is_ip, resolve
from actorcomm.cluster.line import Rejected
from actorcomm.cluster.search import ANSWER_TIMEOUT_S, calling, inquire
from actorcomm.cluster.secret import SECRET_REMEDY, Keys, find_secret
from actorcomm.cluster.trunk import CONNECT_TIMEOUT_S
from actorcomm.errors import Disconnected
from actorcomm.node.handshake import Refused, read_greeting
from actorcomm.node.stream import Stream
from actorcomm.protocol.joining import (
    FOUNDERS_HOST,
    Address,
    Answer,
    Invitation,
    Redirect,
    Refusal,
)
from actorcomm.protocol.messages import PROTOCOL_VERSION

ROUND_TRIPS = 9

_NO_NODE = "start a node there with --listen, and let its port through any firewall"
_NO_PAYLOADS = (
    "fix that node's payload port with --ports and let it through any firewall, "
    "or correct its --advertise"
)


def examine(address: Address) -> Iterator[Finding]:
    yield from isolate("node", None, check_node, *address)


def check_node(host: str, port: int) -> Iterator[Finding]:
    try:
        ips = resolve(host)
    except OSError as error:
        text = f"{host} is not known ({error.strerror})"
        yield Finding("problem", "name", text, "check its spelling, or give an IP address")
        return
    if not is_ip(host):
        yield Finding("ok", "name", f"{host} is {', '.join(ips)}", facts={"addresses": ips})
    troubles = []
    for peer in (Address(ip, port) for ip in ips):
        try:
            socket.create_connection(peer, CONNECT_TIMEOUT_S).close()
        except OSError as error:
            troubles.append(f"{peer} takes no connection ({error.strerror or 'no answer'})")
        else:
            yield Finding("ok", "port", f"{peer} takes connections")
            if (payloads := (yield from _check_control(peer))) is not None:
                yield check_payloads(payloads)
            return
    yield Finding("problem", "port", "; ".join(troubles), _NO_NODE)


def _check_control(peer: Address) -> Generator[Finding, None, Address | None]:
    """Returns where the node takes payloads, if it says."""
    try:
        answer, seconds = asyncio.run(_inquire(peer))
    except Rejected:
        text = "it has another secret, or is no actorcomm node"
        yield Finding("problem", "node", text, SECRET_REMEDY)
        return None
    except (Disconnected, TimeoutError) as error:
        text = str(error) or f"it did not answer in {ANSWER_TIMEOUT_S:g} s"
        yield Finding("problem", "node", text, "see that it is an actorcomm node, and not frozen")
        return None
    if isinstance(answer, Refusal):
        text = f"it accepts the secret, but refuses this host: {answer.reason}"
        yield Finding("problem", "node", text, "install the same actorcomm on every host")
        return None
    yield Finding("ok", "node", f"it accepts the secret, and protocol version {PROTOCOL_VERSION}")
    median = statistics.median(seconds)
    text = f"{median * 1e3:.2f} ms, the median of {len(seconds)} inquiries"
    yield Finding("ok", "round trip", text, facts={"seconds": median})
    if isinstance(answer, Redirect):
        text = f"it does not lead its job, whose leader it reaches at {answer.leader}"
        yield Finding("note", "node", text, "check that node too, since a new one must reach it")
    if not isinstance(answer, Invitation | Redirect) or answer.payloads is None:
        text = "the node names none, as it has not found its job yet"
        yield Finding("note", "payload port", text, "check again once it has")
        return None
    host, port = answer.payloads
    return Address(peer.host if host == FOUNDERS_HOST else host, port)


async def _inquire(peer: Address) -> tuple[Answer, list[float]]:
    """The answer, and the time of each inquiry after the first, which also has to connect."""
    seconds = []
    with calling(Keys(find_secret()), peer) as line:
        for _ in range(1 + ROUND_TRIPS):
            began = time.perf_counter()
            answer = await inquire(line)
            seconds.append(time.perf_counter() - began)
            if isinstance(answer, Refusal):  # The node logs each one.
                break
    return answer, seconds[1:]


def check_payloads(address: Address) -> Finding:
    try:
        with socket.create_connection(address, CONNECT_TIMEOUT_S) as connection:
            connection.setblocking(False)
            has_tls = asyncio.run(_hear_greeting(connection))
    except OSError as error:
        text = f"{address} cannot be reached ({error.strerror or str(error) or 'no answer'})"
        return Finding("problem", "payload port", text, _NO_PAYLOADS)
    except Refused:
        text = f"something else answers at {address}"
        return Finding("problem", "payload port", text, _NO_PAYLOADS)
    text = f"{address} answers, {'with' if has_tls else 'without'} --tls"
    return Finding("ok", "payload port", text, facts={"port": address.port, "tls": has_tls})


async def _hear_greeting(connection: socket.socket) -> bool:
    async with asyncio.timeout(ANSWER_TIMEOUT_S):
        _, has_tls = await read_greeting(Stream(connection))
    return has_tls
