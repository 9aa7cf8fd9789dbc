"""Whole jobs whose nodes come, leave, die, freeze and are cut off at random.

The nodes and ranks check as they go that there is one epoch and one view of each number, and that
all settle a view's exchanges alike. `play(seed)` repeats a failure.
"""

import itertools
from collections import Counter

import pytest

from actorcomm.protocol.epochs import Ballot, Epoch, Promise, Seat
from actorcomm.protocol.journal import Journal
from actorcomm.protocol.paxos import Candidacy
from tests.protocol.model_node import World

LONGEST_S = 60
FAULTS = ("kill", "kill a rank", "leave", "freeze", "cut", "cut one way", "cut all")


def strike(world):
    rng, nodes = world.rng, world.nodes
    fault, node, seconds = rng.choice(FAULTS), rng.choice(nodes), rng.choice([0.5, 1.2, 3, 6])
    side = rng.sample(nodes, rng.randint(1, len(nodes)))
    outward = [(a, b) for a in side for b in nodes if b not in side]
    world.seen["faults"] += 1
    match fault:
        case "kill":
            node.die()
        case "kill a rank" if world.ranks:
            rng.choice(list(world.ranks.values())).die()
        case "leave":
            node.interrupt()
        case "freeze":
            node.frozen_until = world.now + seconds
        case "cut":
            world.cut([*outward, *((b, a) for a, b in outward)], seconds)
        case "cut one way":
            world.cut(outward, seconds)
        case "cut all":
            world.cut(list(itertools.permutations(nodes, 2)), seconds)
    if rng.random() < 0.3:  # Another, in the middle of the recovery.
        world.after(rng.choice([0, 1]) + rng.random() * 0.02, None, strike, world)


def play(seed):
    world = World(seed)
    rng = world.rng
    for _ in range(rng.randint(2, 4)):
        world.after(rng.random() * rng.choice([0.1, 1]), None, world.add_node)
    for _ in range(rng.randint(0, 3)):
        world.after(rng.random() * 1.5, None, strike, world)
    while world.now < 1 or not all(node.is_dead for node in world.nodes):
        world.step()
        if world.now > LONGEST_S:  # Only a job that is still short of --min-ranks may wait.
            living = [node.replica for node in world.nodes if not node.is_dead]
            assert all(each.fate == "member" and not each.coordinator.job for each in living), seed
            return world
    if not world.seen["faults"]:
        assert world.work_left <= 0, seed
        assert {node.end.code for node in world.nodes if node.end and node.directory} == {0}, seed
    first = world.nodes[0]
    world.seen["outlived the founder"] += not first.end and world.work_left <= 0
    return world


def test_nodes_agree_and_the_job_ends_whatever_happens(request):
    seeds = range(request.config.getoption("schedules"))
    seen = sum((play(seed).seen for seed in seeds), Counter())
    assert all(seen[each] for each in ("evicted", "no quorum", "outlived the founder"))


def any_half(epoch, voters):
    return 2 * len(set(epoch.nodes).intersection(voters)) >= len(epoch.seats)


def commit_at_once(journal, length, commit=Journal.commit):
    commit(journal, journal.length)


@pytest.mark.parametrize(
    "rule",
    [(Epoch, "is_quorum", any_half), (Journal, "commit", commit_at_once)],
    ids=["only the first node's half", "all nodes have an entry first"],
)
def test_without_a_rule_it_fails(monkeypatch, rule):
    monkeypatch.setattr(*rule)
    with pytest.raises((AssertionError, IndexError, KeyError)):
        list(map(play, range(1000)))


def test_a_candidate_proposes_what_was_accepted_last():
    candidacy, epochs = Candidacy(Ballot(9, 0)), [Epoch(1, (), n) for n in (1, 2)]
    candidacy.hear(0, Promise(Ballot(9, 0), Ballot(), None))
    assert candidacy.inherited() is None
    candidacy.hear(1, Promise(Ballot(9, 0), Ballot(5, 2), epochs[0]))
    candidacy.hear(2, Promise(Ballot(9, 0), Ballot(5, 1), epochs[1]))
    assert candidacy.inherited() == epochs[0]


@pytest.mark.parametrize("size", range(1, 7))
def test_any_two_quorums_share_a_node(size):
    epoch = Epoch(0, tuple(Seat(node, "", ("host", 1)) for node in range(size)), size)
    sides = (side for n in range(size + 1) for side in itertools.combinations(range(size), n))
    quorums = [set(side) for side in sides if epoch.is_quorum(side)]
    assert min(map(len, quorums)) == (size + 1) // 2
    assert all(a & b for a, b in itertools.product(quorums, repeat=2))


@pytest.mark.parametrize("lost", [(0, 1), (0, 4), (2, 3)])
def test_a_majority_goes_on_in_time_when_others_fall_silent_together(lost):
    """A follower does not watch the other followers until it has lost the leader."""
    for seed in range(2):
        world = World(seed)
        world.work_left = 10**9
        for _ in range(4):
            world.add_node()
        while world.now < 1.5:
            world.step()
        nodes = sorted(world.nodes, key=lambda node: node.replica.seat.node)
        staying = [node for place, node in enumerate(nodes) if place not in lost]
        for place in lost:
            nodes[place].frozen_until = LONGEST_S
        timeouts = 2.5 if 0 in lost else 1
        while world.now < 1.5 + timeouts + 0.6:
            world.step()
            assert all(node.replica.fate == "member" for node in staying), seed
        assert all(len(node.replica.epoch.seats) == len(staying) for node in staying), seed
