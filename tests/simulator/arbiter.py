"""The register that stands for etcd. It can be down, slow or cut off, and can lose its data."""

from tests.simulator.agenda import Process


class Arbiter(Process):
    host, number, is_killed = -1, -1, False

    def __init__(self, world):
        super().__init__(world)
        self.standing, self.was_emptied = None, False

    def __repr__(self):
        return "arbiter"

    def take(self, call):
        node, offer = call
        if offer.replaces(self.standing):
            self.standing = offer.epoch
            self.world.moment("arbitrates", node, offer.epoch)
            self.world.oracle.is_decided(offer.epoch)
        self.world.network.carry(self, node, node.hear_arbiter, (offer, self.standing))
