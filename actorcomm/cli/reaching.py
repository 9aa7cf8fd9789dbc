"""Finding a running node, and asking its admin actor."""

import asyncio
from typing import Any

from actorcomm.actors.inspection import say_nearest
from actorcomm.cluster.addresses import is_ip, parse_address
from actorcomm.cluster.attachment import attach
from actorcomm.cluster.beacon import find_beacons
from actorcomm.cluster.names import ADMIN
from actorcomm.cluster.secret import find_secret
from actorcomm.errors import ActorcommError, InvalidArgument, Refuse, printable
from actorcomm.protocol.joining import Address

NAME_S = 3.0
ANSWER_S = 10.0  # beyond the time that the request itself may take


async def ask(address: Address, verb: str, path: str = "", timeout: float = 0.0) -> Any:
    request = {"verb": verb, "path": path, "timeout": timeout}
    try:
        async with attach(str(address)) as node:
            return await node[ADMIN].call(request, timeout=timeout + ANSWER_S)
    except Refuse as refusal:
        raise InvalidArgument(printable(str(refusal))) from None


async def find_nodes(named: str | None) -> list[Address]:
    """The node at this address or of this name, or else all of this user's on this host."""
    if named is not None and (":" in named or is_ip(named)):
        return [parse_address("a node's address", named)]
    if not (addresses := find_beacons(find_secret())):
        raise InvalidArgument(
            "no node of yours, with your secret, runs on this host; for another host's, "
            "give its HOST:PORT"
        )
    if named is None:
        return addresses
    names = await _names_of(addresses)
    if matches := [address for address, name in names.items() if name == named]:
        return matches
    nearest = say_nearest(named, list(names.values()), "no node of yours on this host")
    raise InvalidArgument(f"{nearest} For another host's, give its HOST:PORT.")


async def find_one_node(named: str | None) -> Address:
    if len(addresses := await find_nodes(named)) == 1:
        return addresses[0]
    names = await _names_of(addresses)
    listed = ", ".join(f"{names.get(each, 'one that is silent')} at {each}" for each in addresses)
    raise InvalidArgument(f"several nodes run here; choose one with --node: {printable(listed)}")


async def _names_of(addresses: list[Address]) -> dict[Address, str]:
    async def name_of(address: Address) -> str | None:
        try:
            async with attach(str(address), timeout=NAME_S) as node:
                return node.name
        except ActorcommError:  # It has just ended, or is frozen.
            return None

    names = await asyncio.gather(*map(name_of, addresses))
    return {each: name for each, name in zip(addresses, names, strict=True) if name is not None}
