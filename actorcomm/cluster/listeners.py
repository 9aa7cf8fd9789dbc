"""Opens the TCP ports at which other nodes reach this one."""

import errno
import socket
from collections.abc import Callable

from actorcomm.cluster.addresses import family_of, is_ip, is_loopback, resolve
from actorcomm.errors import InvalidArgument
from actorcomm.protocol.joining import Address

BACKLOG = 4096

_EVERY_INTERFACE = ("::", "0.0.0.0")  # The first takes both families, where the host has IPv6.
_NOT_ON_THIS_HOST = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def listen_for_nodes(
    address: Address, ports: range | None, say: Callable[[str], None]
) -> socket.socket:
    """Open the port that `--listen` names."""
    host, remedy = address.host, "give --listen one of this host's addresses, or 0.0.0.0"
    try:
        found = resolve(host) if host else list(_EVERY_INTERFACE)
    except OSError as error:
        raise InvalidArgument(f"cannot look up {host} ({error.strerror}); {remedy}") from None
    outward = [ip for ip in found if not is_loopback(ip)]
    if not (outward or is_ip(host) or "localhost" in host.lower()):
        # Many systems give their own name as 127.0.1.1, where no other host could call.
        say(f"{host} is {found[0]} on this host, so this node listens on every interface")
        outward = list(_EVERY_INTERFACE)
    wanted = range(address.port, address.port + 1) if address.port else ports
    taken = "stop what holds it, or give --listen another port" if address.port else "widen --ports"
    return _listen(outward or found, wanted, remedy, taken)


def listen_for_payloads(
    interface: str, advertise: str | None, ports: range | None
) -> socket.socket:
    """Open a free port on `interface`, or wherever calls to the advertised host may arrive."""
    candidates = [interface]
    if advertise is not None:  # It may be a name, or the address of a router in front of us.
        candidates = [*filter(is_ip, [advertise]), *_EVERY_INTERFACE]
    return _listen(candidates, ports, "name this host with --advertise", "widen --ports")


def reserve_port() -> socket.socket:
    """It takes no calls. The kernel gives its port only to a server that asks for it by number."""
    return _bind_everywhere(0)


def listen_at(address: Address) -> socket.socket:
    """An empty host stands for every interface. Raises OSError."""
    return _bind(address, BACKLOG) if address.host else _bind_everywhere(address.port, BACKLOG)


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def _listen(ips: list[str], ports: range | None, if_foreign: str, if_taken: str) -> socket.socket:
    """Listen on the first of `ips` that this host has, at the first free one of `ports`."""
    for ip in ips:
        for port in ports or (0,):
            try:
                return _bind(Address(ip, port), BACKLOG)
            except OSError as error:
                if error.errno in _NOT_ON_THIS_HOST:
                    break
                if error.errno != errno.EADDRINUSE:
                    raise InvalidArgument(
                        f"cannot listen at {Address(ip, port)} ({error.strerror}); "
                        "choose another address or port"
                    ) from None
        else:
            which = "every port"
            if ports:
                last = f" to {ports[-1]}" if len(ports) > 1 else ""
                which = f"{'every port from' if last else 'port'} {ports[0]}{last}"
            raise InvalidArgument(f"{which} is in use on {ip}; {if_taken}")
    raise InvalidArgument(f"this host has no address {' or '.join(ips)}; {if_foreign}")


def _bind_everywhere(port: int, backlog: int | None = None) -> socket.socket:
    try:
        return _bind(Address(_EVERY_INTERFACE[0], port), backlog)
    except OSError:
        return _bind(Address(_EVERY_INTERFACE[1], port), backlog)


def _bind(address: Address, backlog: int | None = None) -> socket.socket:
    listener = socket.socket(family_of(address.host), socket.SOCK_STREAM)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind(address)
        if backlog is not None:
            listener.listen(backlog)
    except OSError:
        listener.close()
        raise
    return listener
