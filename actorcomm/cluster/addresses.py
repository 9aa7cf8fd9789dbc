"""Reading addresses, and finding out where they lead."""

import asyncio
import contextlib
import fcntl
import ipaddress
import os
import re
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from actorcomm.errors import InvalidArgument
from actorcomm.protocol.joining import Address

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
MAX_PORT = 65535

_SIOCGIFADDR = 0x8915
_HOST_AND_PORT = re.compile(r"(?:\[(?P<six>[^\]]+)\]|(?P<other>[^:\[\]]*))(?::(?P<port>[0-9]+))?")

T = TypeVar("T")


def parse_address(
    option: str, text: str, *, to_listen: bool = False, default_port: int = DEFAULT_PORT
) -> Address:
    """To listen, an empty host stands for every interface, and port 0 for any free one."""
    host, port = text, default_port
    if match := _HOST_AND_PORT.fullmatch(text):
        host, port = match["six"] or match["other"], int(match["port"] or default_port)
    is_open = not host or port == 0 or is_wildcard(host)
    if not text or (host and not _is_host(host)) or port > MAX_PORT or (is_open and not to_listen):
        example = f"0.0.0.0:{DEFAULT_PORT}" if to_listen else f"10.0.0.1:{default_port}"
        raise InvalidArgument(
            f"{option} takes HOST or HOST:PORT, such as {example}, lab-0 or [fd00::1]:4000; "
            f"got {text!r}"
        )
    return Address(host, port)


def parse_local_port(option: str, text: str) -> Address:
    """[HOST:]PORT to listen at, on loopback unless it names a host. Port 0 is any free one."""
    match = _HOST_AND_PORT.fullmatch(text if ":" in text else f":{text}")
    host = (match and (match["six"] or match["other"])) or LOOPBACK
    if not (match and match["port"] and _is_host(host) and float(match["port"]) <= MAX_PORT):
        raise InvalidArgument(
            f"{option} takes PORT or HOST:PORT, such as 9400 or 0.0.0.0:9400; got {text!r}"
        )
    return Address(host, int(match["port"]))


def parse_host(option: str, text: str) -> str:
    host = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if not _is_host(host) or is_wildcard(host):
        raise InvalidArgument(
            f"{option} takes a name or an IP address that other hosts can reach, without a port; "
            f"got {text!r}"
        )
    return host


def parse_ports(option: str, text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]) <= MAX_PORT:
        raise InvalidArgument(
            f"{option} takes LOW-HIGH, from 1 to {MAX_PORT}, such as 29501-29510; got {text!r}"
        )
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return is_ip(host) and ipaddress.ip_address(host).is_loopback


def is_wildcard(host: str) -> bool:
    return is_ip(host) and ipaddress.ip_address(host).is_unspecified


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def resolve(host: str) -> list[str]:
    """The host's IP addresses, with those of IPv4 first. It blocks, and may raise OSError."""
    if is_ip(host):
        return [host]
    found = (str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return sorted(dict.fromkeys(found), key=family_of)


async def look_up(host: str) -> list[str]:
    """As `resolve`, without blocking the loop."""
    return [host] if is_ip(host) else await in_thread(lambda: resolve(host))


async def in_thread(call: Callable[[], T]) -> T:
    """The loop's own threads would keep the node from exiting while a server is silent."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def local_end(peer: Address) -> str:
    """This host's address on its route to an IP address. Nothing is sent or looked up."""
    with socket.socket(family_of(peer.host), socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


def place_toward(name: str, ip: str) -> tuple[str, str]:
    """The interface to listen on, and this host's name for others that reach `name` as well."""
    local = local_end(Address(ip, DEFAULT_PORT))
    if is_loopback(local) and not is_ip(name) and "localhost" not in name.lower():
        return "::" if ":" in local else "0.0.0.0", name  # It is this host's own name.
    return local, local


def choose_host(own: str, others: Sequence[str]) -> str:
    """An address of this host that others can reach, from what each knows of its own.

    Only nodes on the host of a founder that listens everywhere know none, and give "".
    """
    known = next(filter(None, others), None)
    return own or (LOOPBACK if known is None else local_end(Address(known, DEFAULT_PORT)))


def own_addresses() -> list[str]:
    """The IPv4 address of each interface but loopback."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has none.
                request = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                found.append(socket.inet_ntoa(request[20:24]))
    return [ip for ip in found if not is_loopback(ip)]


def _is_host(host: str) -> bool:
    # A zone, as in fe80::1%eth0, would mean something else on each host.
    if is_ip(host):
        return "%" not in host
    labels = host.removesuffix(".").split(".")
    is_name = all(re.fullmatch(r"[\w-]{1,63}", label, re.ASCII) for label in labels)
    return is_name and len(host) < 255 and not labels[-1].isdigit()
