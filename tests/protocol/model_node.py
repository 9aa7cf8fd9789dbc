"""Nodes for the seeded tests: the real replica, on a clock and a network of the test's own."""

import heapq
import itertools
import random
import signal
from collections import Counter

from actorcomm.cluster import wire
from actorcomm.protocol import events, messages, orders
from actorcomm.protocol.actions import Kill, Spawn
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.epochs import Envelope, Handover
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.replica import Post, Replica
from tests.protocol.model_rank import Rank

TERMS = NodeTerms(node_timeout=1.0)
TICK_S, MOVE_S, JOIN_TIMEOUT_S = 0.1, 0.01, 10


class Node:
    def __init__(self, world, ranks):
        self.world, self.born = world, world.now
        self.token, self.address = f"token {len(world.nodes)}", Address("host", len(world.nodes))
        self.joining = events.Joining(ranks, self.address, TERMS)
        self.replica, self.end, self.directory = None, None, {}
        self.is_dead = self.is_stopping = False
        self.frozen_until = 0.0
        world.nodes.append(self)
        world.after(0, self, self.tick)

    @property
    def ranks(self):
        return [rank for rank in self.world.ranks.values() if self.world.home[rank.member] is self]

    def tick(self):
        world = self.world
        if self.replica is not None:
            self.replica.tick(TICK_S)
        elif world.now - self.born > JOIN_TIMEOUT_S:
            self.die()
        else:
            for node in world.nodes:
                if node.replica is not None and node.replica.leads:
                    world.carry(
                        self, node, node.replica.admit, self.token, self.address, self.joining
                    )
        world.after(TICK_S, self, self.tick)

    def hear(self, envelope):
        if self.replica is not None:
            self.replica.hear(envelope)
        elif isinstance(envelope.word, Handover):
            self.replica = Replica.join(self.token, envelope.word)

    def act(self):
        if (replica := self.replica) is None or self.is_dead:
            return
        for effect in replica.take_effects():
            self.world.post(self, effect) if isinstance(effect, Post) else self.obey(effect)
        assert self.world.epochs.setdefault(replica.epoch.number, replica.epoch) == replica.epoch
        if replica.fate == "evicted" or (replica.fate == "no quorum" and replica.is_hopeless):
            self.world.seen[replica.fate] += 1
            self.die()

    def obey(self, order):
        world = self.world
        match order:
            case orders.Directory(own_node, addresses):
                assert own_node == self.replica.seat.node
                self.directory = dict(addresses)
            case Spawn(member):
                assert member not in world.home
                world.ranks[member], world.home[member] = Rank(world, member), self
            case Kill(member) if member in world.ranks:
                world.ranks[member].die()
            case orders.Deliver(members, message):
                if isinstance(message, messages.Install):
                    assert world.views.setdefault(message.view.number, message.view) == message.view
                    assert self.directory.keys() >= set(message.view.nodes)
                for member in filter(world.ranks.__contains__, members):
                    assert world.home[member] is self
                    world.ranks[member].inbox.append(message)
            case orders.Reject(_, reason):
                raise AssertionError(reason)
            case orders.End():
                self.end = order
                self.die()

    def interrupt(self):
        if self.replica is not None and not self.is_dead:
            self.is_stopping = True
            self.replica.submit(events.Interrupted(int(signal.SIGTERM)))

    def die(self):
        self.is_dead = True
        for rank in self.ranks:
            del self.world.ranks[rank.member]


class World:
    """Messages are delayed and overtaken at random, and in some worlds lost."""

    def __init__(self, seed):
        self.rng, self.now, self.seen = random.Random(seed), 0.0, Counter()
        self.nodes, self.ranks, self.home, self.cuts = [], {}, {}, Counter()
        self.epochs, self.views, self.settled = {}, {}, {}
        self.arrivals, self.commits, self.work_left = Counter(), Counter(), 100
        self._agenda, self._serials = [], itertools.count()
        self._loss, self._encodes = self.rng.choice([0, 0, 0.02]), seed % 20 == 0
        founder, coordinator = self.add_node(), Coordinator(TERMS, self.rng.randint(1, 3), 2)
        founder.replica = Replica.found(
            founder.token, founder.address, founder.joining, coordinator
        )
        self.after(0, None, self._move_ranks)

    def add_node(self):
        return Node(self, self.rng.randint(1, 2))

    def after(self, seconds, node, action, *arguments):
        entry = self.now + seconds, next(self._serials), node, action, arguments
        heapq.heappush(self._agenda, entry)

    def step(self):
        self.now, _, node, action, arguments = heapq.heappop(self._agenda)
        if node is None:
            action(*arguments)
        elif node.frozen_until > self.now:
            self.after(node.frozen_until - self.now, node, action, *arguments)
        elif not node.is_dead:
            action(*arguments)
            node.act()

    def carry(self, sender, receiver, action, *arguments):
        if not self.cuts[sender, receiver] and self.rng.random() >= self._loss:
            delay = self.rng.choice([0.001, 0.002, 0.005, 0.005, 0.05]) * self.rng.random()
            self.after(delay, receiver, action, *arguments)

    def post(self, sender, post):
        receiver = self.nodes[post.to.address.port]
        if self._encodes:
            assert wire.decode(wire.encode(post.envelope), Envelope) == post.envelope
        if not receiver.is_dead:
            self.carry(sender, receiver, receiver.hear, post.envelope)
        elif not self.cuts[sender, receiver]:
            self.carry(receiver, sender, sender.replica.refused, receiver.token)

    def cut(self, pairs, seconds):
        self.cuts.update(pairs)
        self.after(seconds, None, self.cuts.subtract, pairs)

    def connect(self, member):
        self.home[member].replica.submit(events.Calling(0, member, messages.Terms()))

    def receive(self, member, message):
        self.home[member].replica.submit(events.Heard(member, message))

    def exited(self, member, code):
        self.home[member].replica.submit(events.Exited(member, code))

    def _move_ranks(self):
        for rank in list(self.ranks.values()):
            node = self.home[rank.member]
            if node.frozen_until <= self.now and rank.member in self.ranks:
                if node.is_stopping and not rank.ending:
                    rank.die()
                if moves := rank.moves():
                    self.rng.choice(moves)()
                    node.act()
        self.after(MOVE_S, None, self._move_ranks)
