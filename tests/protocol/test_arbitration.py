"""Which side of a partition an arbiter lets go on, and how soon. The node timeout is 1 s."""

import itertools
import random

import pytest

from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.epochs import Application, Handover
from actorcomm.protocol.events import Joining
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.replica import Post, Replica

TERMS, ADDRESS = NodeTerms(node_timeout=1.0, arbiter=True), Address("host", 1)
STEP_S, STEPS_PER_TICK = 0.01, 5


class Nodes:
    """A message takes one step. The nodes in `apart` hear only each other, and the arbiter."""

    def __init__(self, count, terms=TERMS, seed=0):
        joining, self._rng = Joining(1, ADDRESS, terms), random.Random(count + seed)
        self.lateness = 0  # the chance that a node's mail to another waits a further step
        first = Replica.found("0", ADDRESS, joining, Coordinator(terms, count + 1, 0))
        self.replicas, self.standing, self._mail = {0: first}, first.epoch, []
        self.apart, self.without_arbiter, self.lost_quorum = set(), set(), set()
        self._phases = [self._rng.randrange(STEPS_PER_TICK) for _ in range(count)]
        for node in range(1, count):
            first.admit(Application("", str(node), ADDRESS, joining, was_called_back=True))
        self.run(0.2)

    def run(self, seconds):
        for step in range(round(seconds / STEP_S)):
            mail, self._mail = self._mail, []
            late = {}
            for sender, effect in mail:
                way = sender, effect.to.node if isinstance(effect, Post) else None
                if late.setdefault(way, self._rng.random() < self.lateness):
                    self._mail.append((sender, effect))
                else:
                    self._carry(sender, effect)
            for node, replica in self.replicas.items():
                if step % STEPS_PER_TICK == self._phases[node]:
                    replica.tick(STEP_S * STEPS_PER_TICK)
                self._mail += [(node, effect) for effect in replica.take_effects()]
                if replica.fate == "no quorum":
                    self.lost_quorum.add(node)

    def with_fate(self, fate):
        return {node for node, replica in self.replicas.items() if replica.fate == fate}

    def _carry(self, sender, effect):
        if isinstance(effect, Offer) and sender not in self.without_arbiter:
            self.standing = effect.epoch if effect.replaces(self.standing) else self.standing
            self.replicas[sender].arbitrated(effect, self.standing)
        elif isinstance(effect, Post) and (sender in self.apart) == (effect.to.node in self.apart):
            if effect.to.node in self.replicas:
                self.replicas[effect.to.node].hear(effect.envelope)
            elif isinstance(word := effect.envelope.word, Handover):
                self.replicas[effect.to.node] = Replica.join(effect.to.token, word)


def sides(count):
    sizes = range(1, count)
    return [set(side) for n in sizes for side in itertools.combinations(range(count), n)]


@pytest.mark.parametrize("count", range(2, 6))
def test_the_larger_side_wins_where_both_reach_the_arbiter(count):
    for side in sides(count):
        nodes = Nodes(count)
        if nodes.standing.is_quorum(side):
            nodes.apart = side
            nodes.run(3)
            assert set(nodes.standing.nodes) == nodes.with_fate("member") == side
            assert not nodes.lost_quorum


@pytest.mark.parametrize(("lateness", "seconds"), [(0.2, 1.4), (0.8, 2.2)])
def test_rivals_for_a_lost_first_nodes_place_do_not_hold_each_other_up(lateness, seconds):
    for seed in range(40):
        nodes = Nodes(4, seed=seed)
        nodes.apart, nodes.lateness = {0}, lateness
        nodes.run(seconds)
        assert set(nodes.standing.nodes) == {1, 2, 3}, seed


@pytest.mark.parametrize("count", range(2, 6))
def test_any_side_goes_on_in_time_if_the_other_cannot(count):
    for side in sides(count):
        nodes = Nodes(count)
        nodes.apart, nodes.without_arbiter = side, set(range(count)) - side
        nodes.run(4.5)
        assert set(nodes.standing.nodes) == nodes.with_fate("member") == side
        assert nodes.lost_quorum == nodes.without_arbiter


def test_an_arbiter_that_has_forgotten_lets_no_second_side_go_on():
    nodes = Nodes(3)
    nodes.apart, nodes.without_arbiter = {2}, {0, 1}
    nodes.run(3)
    assert nodes.standing.nodes == (2,)
    nodes.standing, nodes.without_arbiter = None, {2}
    nodes.run(5)
    assert nodes.standing is None
    assert nodes.with_fate("member") == {2}
    nodes.without_arbiter = set()
    nodes.run(2)
    assert nodes.with_fate("evicted") == {0, 1}


def test_nobody_is_dropped_if_the_peers_come_back_before_the_arbiter():
    nodes = Nodes(3)
    nodes.apart, nodes.without_arbiter = {0}, {0, 1, 2}
    nodes.run(2.5)
    nodes.apart = set()
    nodes.run(3)
    assert [replica.epoch.nodes for replica in nodes.replicas.values()] == [(0, 1, 2)] * 3
    assert not nodes.lost_quorum


@pytest.mark.parametrize("away_s", [1.8, 1.85, 1.9, 1.95, 2.0, 2.05])
def test_without_one_a_first_node_that_comes_back_does_not_spread_its_lack_of_a_quorum(away_s):
    nodes = Nodes(5, NodeTerms(node_timeout=1.0))
    nodes.apart = {4}
    nodes.run(1.05)
    nodes.apart = {0, 4}
    nodes.run(away_s)
    nodes.apart = {4}
    nodes.run(3)
    assert nodes.lost_quorum <= {0, 4}
    assert nodes.with_fate("member") >= {1, 2, 3}
