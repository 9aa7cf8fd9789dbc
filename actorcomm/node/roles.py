"""Where a node's events go, and where its orders come from."""

import asyncio
from collections.abc import Callable

from actorcomm.cluster.gate import Gate
from actorcomm.cluster.trunk import CALLERS_PATIENCE, Broken, Trunk
from actorcomm.node.fuse import Fuse
from actorcomm.node.options import NodeOptions
from actorcomm.protocol.actions import Say
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.events import Event, GaveUp, Joining, Lost
from actorcomm.protocol.joining import FOUNDER, Refusal
from actorcomm.protocol.orders import FAILED, REFUSED, End, Order

FAREWELL_S = 4.0  # for the other nodes to take their last order


class Founder:
    """Runs the job's coordinator, for this node and for those that call its gate."""

    def __init__(
        self, options: NodeOptions, gate: Gate | None, obey: Callable[[Order], None]
    ) -> None:
        self._coordinator = Coordinator(options.terms, options.ranks_to_start, options.restarts)
        self._join_timeout, self._gate, self._obey = options.join_timeout, gate, obey
        self._nodes: dict[bytes, int] = {}
        self._callers: dict[int, bytes] = {}
        if gate is not None:
            gate.on_event = self._hear

    def submit(self, event: Event) -> None:
        self._apply(FOUNDER, event)

    async def serve(self) -> None:
        await asyncio.sleep(self._join_timeout)
        self.submit(GaveUp(self._join_timeout))

    async def close(self, is_orderly: bool) -> None:
        if self._gate is not None and is_orderly:
            await self._gate.await_hang_ups(FAREWELL_S)

    def _hear(self, caller: bytes, event: Event) -> None:
        assert self._gate is not None
        if caller in self._nodes:
            node = self._nodes[caller]
            self._apply(node, event)
            if isinstance(event, Lost):
                del self._nodes[caller], self._callers[node]
        elif isinstance(event, Joining):
            if (objection := self._coordinator.objection(event)) is not None:
                self._obey(Say(f"turned away a node: {objection}"))
                self._gate.send(caller, Refusal(objection))
                return
            node = self._nodes[caller] = self._coordinator.next_node
            self._callers[node] = caller
            self._apply(node, event)

    def _apply(self, source: int, event: Event) -> None:
        for node, orders in self._coordinator.apply(source, event).items():
            for order in orders:
                if node == FOUNDER:
                    self._obey(order)
                else:
                    assert self._gate is not None
                    self._gate.send(self._callers[node], order)


class Joiner:
    """Leaves every decision to the founder, and cannot go on without it."""

    def __init__(self, options: NodeOptions, trunk: Trunk, obey: Callable[[Order], None]) -> None:
        self._trunk, self._obey = trunk, obey
        self._patience = options.terms.node_timeout * CALLERS_PATIENCE
        self._fuse = Fuse(self._patience)

    def submit(self, event: Event) -> None:
        self._trunk.send(event)

    async def serve(self) -> None:
        founder = f"the founder at {self._trunk.peer}"
        try:
            while not isinstance(order := await self._trunk.receive(Order | Refusal), Refusal):
                self._obey(order)
                await asyncio.sleep(0)  # A message that is ready at once does not yield.
            self._obey(End(REFUSED, (f"{founder} refused this node: {order.reason}",)))
        except Broken as error:
            why = (
                f"lost {founder} ({error}): it has ended, or was silent for {self._patience:g} s, "
                "which is half of --node-timeout. This node has ended its ranks."
            )
            self._obey(End(FAILED, (why,)))

    async def close(self, is_orderly: bool) -> None:
        self._fuse.close()
        self._trunk.close()
