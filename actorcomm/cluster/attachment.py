"""How a program that is no node reaches the actors of one."""

import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

from actorcomm.actors import Ref
from actorcomm.cluster.addresses import parse_address
from actorcomm.cluster.mesh import ATTACHED, Mesh
from actorcomm.cluster.names import require_path
from actorcomm.cluster.secret import Keys, find_secret
from actorcomm.errors import Disconnected, InvalidArgument

log = logging.getLogger("actorcomm")


class Attachment:
    """What `attach` gives: the node called `name`, for as long as the block lasts."""

    def __init__(self, mesh: Mesh, name: str) -> None:
        self._mesh, self.name = mesh, name

    def __repr__(self) -> str:
        return f"<Attachment to node {self.name!r}>"

    def __getitem__(self, name: str) -> Ref[Any]:
        """Refer to "counter" or "pool/worker" there, or to "counter@lab-2" on a node it knows."""
        path, at, node = require_path(name).partition("@")
        return self._mesh.lookup(node if at else self.name, path)


@contextlib.asynccontextmanager
async def attach(
    address: str, *, timeout: float = 10.0, secret: str | None = None
) -> AsyncIterator[Attachment]:
    """Connect to the node at "HOST:PORT". Raises `Disconnected` if that fails.

    `timeout` limits the wait for it, and how long it may be silent before it counts as down.
    """
    if not isinstance(address, str):
        raise InvalidArgument(f'attach takes text, such as "lab-1:29500"; got {address!r}')
    if secret is not None and not (isinstance(secret, str) and secret):
        raise InvalidArgument("secret must be text that is not empty, or None for the usual one")
    where, keys = parse_address("attach", address), Keys(secret or find_secret())
    mesh = Mesh(f"{ATTACHED}{secrets.token_hex(8)}", keys, None, (), timeout, log.info)
    try:
        try:
            connection = await mesh.reach(mesh.peer(str(where)))
        except Disconnected as error:
            raise Disconnected(f"cannot attach to {error}") from None
        yield Attachment(mesh, connection.name)
    finally:
        await mesh.close()
