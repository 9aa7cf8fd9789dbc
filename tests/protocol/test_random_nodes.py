"""Whole jobs whose nodes come, leave and die at random, over links that delay at random."""

import random
import signal
from collections import Counter, deque

import pytest

from actorcomm.protocol import events, messages, orders
from actorcomm.protocol.actions import Kill, Spawn
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.messages import Terms
from tests.protocol.model_rank import Rank

MAX_EVENTS = 50_000


class Node:
    """Each direction of its link keeps its order. When the link breaks, any tail of it is lost."""

    def __init__(self, world, number):
        self.world, self.number = world, number
        self.events, self.orders = deque(), deque()
        self.directory, self.end, self.is_dead, self.is_stopping = {}, None, False, False

    @property
    def ranks(self):
        return [rank for rank in self.world.ranks.values() if self.world.home[rank.member] is self]

    def moves(self):
        return [self.report] * bool(self.events) + [self.obey] * bool(self.orders)

    def report(self):
        self.world.apply(self.number, self.events.popleft())

    def obey(self):
        world = self.world
        assert self.end is None
        match self.orders.popleft():
            case orders.Directory(own_node, addresses):
                assert own_node == self.number
                self.directory = dict(addresses)
            case Spawn(member) if self.is_stopping:
                self.events.append(events.Exited(member, -signal.SIGTERM))
            case Spawn(member):
                assert member.rank not in {living.rank for living in world.ranks}
                assert world.node_of.setdefault(member.rank, self.number) == self.number
                world.ranks[member], world.home[member] = Rank(world, member), self
            case Kill(member) if member in world.ranks:
                assert (world.home[member], world.ranks[member].view) == (self, None)
                world.ranks[member].die()
            case orders.Deliver(members, message):
                if isinstance(message, messages.Install):
                    self.check(message.view)
                for member in filter(world.ranks.__contains__, members):
                    assert world.home[member] is self
                    world.ranks[member].inbox.append(message)
            case orders.Reject(_, reason):
                raise AssertionError(reason)
            case orders.End() as end:
                assert not self.ranks
                self.end = end

    def check(self, view):
        assert self.world.views.setdefault(view.number, view) == view
        assert view.nodes == () or any(view.nodes)
        for rank, node in zip(view.ranks, view.nodes or [0] * len(view.ranks), strict=True):
            assert self.world.node_of.setdefault(rank, node) == node
            assert node in self.directory

    def interrupt(self):
        self.is_stopping = True
        self.events.append(events.Interrupted(signal.SIGTERM))
        for rank in self.ranks:
            rank.die()

    def die(self, rng):
        for rank in self.ranks:
            del self.world.ranks[rank.member]
        arrived = list(self.events)[: rng.randint(0, len(self.events))]
        self.is_dead, self.events, self.orders = True, deque([*arrived, events.Lost()]), deque()


class World:
    def __init__(self, min_ranks):
        self.settings = (NodeTerms(), min_ranks, 2)
        self.coordinator, self.log = Coordinator(*self.settings), []
        self.nodes, self.ranks, self.home, self.node_of = [], {}, {}, {}
        self.views, self.settled, self.arrivals, self.commits = {}, {}, Counter(), Counter()
        self.work_left = 30

    def add_node(self, ranks):
        joining = events.Joining(ranks, Address("host", 1), NodeTerms())
        if not self.nodes or self.coordinator.objection(joining) is None:
            self.nodes.append(Node(self, self.coordinator.next_node))
            self.apply(len(self.nodes) - 1, joining)

    def apply(self, source, event):
        self.log.append((source, event, self.coordinator.apply(source, event)))
        for number, given in self.log[-1][2].items():
            if not self.nodes[number].is_dead:
                self.nodes[number].orders += given

    def connect(self, member):
        self.home[member].events.append(events.Calling(0, member, Terms()))

    def receive(self, member, message):
        self.home[member].events.append(events.Heard(member, message))

    def exited(self, member, code):
        self.home[member].events.append(events.Exited(member, code))


def play(seed):
    rng = random.Random(seed)
    world, harm, harmed = World(rng.randint(1, 4)), rng.choice([0, 0.005, 0.03]), 0
    world.add_node(rng.randint(0, 2))
    for _ in range(MAX_EVENTS):
        moves = [move for part in (*world.nodes, *world.ranks.values()) for move in part.moves()]
        joiners = [n for n in world.nodes[1:] if not (n.is_dead or n.end or n.is_stopping)]
        if not moves and world.coordinator.job is not None:
            break
        if not moves or (len(world.nodes) < 5 and rng.random() < 0.02):
            world.add_node(rng.randint(0, 2))
        elif harmed < 3 and rng.random() < harm:
            harmed += 1
            if joiners and rng.random() < 0.6:
                node = rng.choice(joiners)
                node.die(rng) if rng.random() < 0.5 else node.interrupt()
            elif world.ranks:
                rng.choice(list(world.ranks.values())).die()
        else:
            rng.choice(moves)()
    assert all(node.end or node.is_dead for node in world.nodes), f"seed {seed} hangs"
    [code] = {node.end.code for node in world.nodes if node.end and not node.is_stopping}
    assert harmed or code == 0
    assert world.work_left <= 0 or code != 0
    nodes = [node for _, node in sorted(world.node_of.items())]
    assert nodes == sorted(nodes)  # So each node's ranks have consecutive numbers.
    return world


@pytest.mark.parametrize("first_seed", [0, 150])
def test_all_nodes_agree_and_end_whatever_the_order_of_events(first_seed):
    worlds = [play(seed) for seed in range(first_seed, first_seed + 150)]
    grown = [w for w in worlds if 1 in w.views and len(w.views[1].members) < len(w.node_of)]
    assert any(max(w.node_of) in view.ranks for w in grown for view in w.views.values())
    assert any(node.is_dead and w.nodes[0].end.code == 0 for w in worlds for node in w.nodes)


def test_a_copy_that_applies_the_same_events_gives_the_same_orders():
    for seed in range(20):
        world = play(seed)
        copy = Coordinator(*world.settings)
        for source, event, given in world.log:
            assert copy.apply(source, event) == given
