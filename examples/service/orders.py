"""A shop on one node that takes orders from a till on another. Either may die and come back.

actorcomm node shop.toml
actorcomm node till.toml    # in another terminal; then kill either, and start it again
"""

from dataclasses import dataclass

import actorcomm as ac


@ac.message
@dataclass(frozen=True)
class Order:
    number: int
    item: str
    count: int


@ac.message
@dataclass(frozen=True)
class Receipt:
    number: int
    cents: int


class Shop(ac.Actor[Order]):
    def __init__(self, prices: dict[str, int]) -> None:
        self.prices = prices

    async def handle(self, message: Order) -> Receipt:
        if message.item not in self.prices:
            raise ac.Refuse(f"we sell no {message.item}")
        return Receipt(message.number, message.count * self.prices[message.item])


class Till(ac.Actor[str | ac.NodeUp | ac.NodeDown]):
    """Places one order after another, and waits while the shop's node is down."""

    def __init__(self, node: str, item: str, every: float) -> None:
        self.node, self.item, self.every = node, item, every
        self.is_open = False

    async def on_start(self) -> None:
        self.shop = self.lookup(f"shop@{self.node}", Shop)
        self.number = self.restore(1)
        self.monitor_node(self.node)
        self.send_every(self.every, "order")

    async def handle(self, message: str | ac.NodeUp | ac.NodeDown) -> None:
        match message:
            case ac.NodeUp(node):
                self.is_open = True
                print(f"{node} is up")
            case ac.NodeDown(node, reason):
                self.is_open = False
                print(f"{node} is down: {reason}")
            case "order" if self.is_open:
                await self.order()

    async def order(self) -> None:
        try:
            receipt = await self.shop.call(Order(self.number, self.item, 1 + self.number % 3))
        except (ac.ActorDied, ac.CallTimeout):
            print(f"order {self.number} got no answer, and will be placed again")
            return
        print(f"order {receipt.number} costs {receipt.cents} cents")
        self.number += 1
        self.checkpoint(self.number)
