"""How commands find the nodes on their own host, with no file that could be left behind.

A node binds an abstract Unix socket, and never listens on it. Its name holds the node's address,
and a short digest by which only the same user with the same secret recognises it.
"""

import hmac
import os
import re
import socket
from pathlib import Path

from actorcomm.errors import InvalidArgument
from actorcomm.protocol.joining import Address

_NAME = re.compile(r" @(actorcomm-node-[0-9a-f]{8}-([0-9]{1,5})-(\S+))$", re.MULTILINE)


def open_beacon(secret: str, address: Address) -> socket.socket:
    beacon = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        beacon.bind(f"\0{_name(secret, address)}")
    except OSError as error:
        beacon.close()
        raise InvalidArgument(
            f"cannot announce the node at {address} ({error.strerror}); listen at another port"
        ) from None
    return beacon


def find_beacons(secret: str) -> list[Address]:
    """In this network namespace."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    named = {name: Address(host, int(port)) for name, port, host in _NAME.findall(table)}
    return sorted(address for name, address in named.items() if name == _name(secret, address))


def _name(secret: str, address: Address) -> str:
    purpose = f"actorcomm beacon {os.geteuid()} {address}".encode()
    digest = hmac.digest(os.fsencode(secret), purpose, "sha256")[:4].hex()
    return f"actorcomm-node-{digest}-{address.port}-{address.host}"
