"""Lets the user's actors in a rank reach those of nodes. Nothing opens until one looks."""

import logging
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from actorcomm.actors import NodeDown, NodeUp, Ref, Supervisor
from actorcomm.cluster.addresses import parse_address
from actorcomm.cluster.environment import Lodging
from actorcomm.cluster.secret import Keys, find_secret

if TYPE_CHECKING:
    from actorcomm.cluster.mesh import Mesh

log = logging.getLogger("actorcomm")


class Outreach:
    """The `Remote` of a rank's tree. To the nodes, it is an attached process."""

    def __init__(self, top: Supervisor, lodging: Lodging) -> None:
        self._top, self._lodging = top, lodging
        self._mesh: Mesh | None = None
        top._nodes = self

    def lookup(self, node: str, path: str) -> Ref[Any]:
        return self._open().lookup(node, path)

    def watch_node(
        self, node: str, notify: Callable[[NodeUp | NodeDown], None]
    ) -> Callable[[], None]:
        return self._open().watch_node(node, notify)

    async def close(self) -> None:
        if self._mesh is not None:
            await self._mesh.close()

    def _open(self) -> "Mesh":
        if self._mesh is None:
            from actorcomm.cluster.mesh import ATTACHED, Mesh

            peers = [parse_address("a node's address", peer) for peer in self._lodging.peers]
            name, timeout = f"{ATTACHED}rank-{secrets.token_hex(8)}", self._lodging.node_timeout
            self._mesh = Mesh(name, Keys(find_secret()), None, peers, timeout, log.warning)
            self._mesh.serve(self._top, {})
        return self._mesh
