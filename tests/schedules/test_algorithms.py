"""Every schedule over links, proved by the checker, and its bytes against the formulas."""

import math
import random
from collections import Counter

import pytest

from actorcomm.arrays.dtypes import by_name
from actorcomm.schedules import algorithms, costs, meetings
from actorcomm.schedules.algorithms import Choice
from actorcomm.schedules.checker import ScheduleError, check
from actorcomm.schedules.network import Network
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.program import Code
from actorcomm.schedules.topology import Layout, torus_sides
from tests.comm.conformance import ALL_REDUCE, OTHERS

SIZES = [*range(1, 14), 16, 24]
NAMED = [(Kind.ALL_REDUCE, name) for name in ALL_REDUCE[1:]]
NAMED += [(kind, name) for kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER) for name in OTHERS[1:]]


def programs(patterns, algorithm, layout, piece):
    choice = Choice(algorithm, layout, piece)
    return [list(algorithms.schedule(p, choice, member, 0)) for member, p in enumerate(patterns)]


def prove(pattern, algorithm, layout, piece=1 << 20):
    patterns = [pattern] * len(layout.order)
    return check(patterns, programs(patterns, algorithm, layout, piece))


def on_hosts(*counts):
    nodes = [node for node, count in enumerate(counts) for _ in range(count)]
    return Layout.of(nodes, range(len(counts)))


def random_layout(rng, size):
    nodes = [rng.randrange(rng.randint(1, 5)) for _ in range(size)]
    return Layout.of(nodes, rng.sample(range(5), 5))


def by_sender(sent, size):
    return [sum(n for (sender, _), n in sent.items() if sender == member) for member in range(size)]


@pytest.mark.parametrize("size", SIZES)
def test_every_contribution_counts_once(size):
    rng = random.Random(size)
    for kind, algorithm in NAMED * (4 if size < 10 else 1):
        dtype, piece = by_name(rng.choice(["uint8", "int16"])), rng.choice([2, 4, 100])
        if kind is Kind.ALL_REDUCE:
            counts = [rng.choice([0, 1, size - 1, size + 1, 3 * size + 2])]
        else:
            counts = [rng.randrange(6) for _ in range(size)]
            if rng.random() < 0.4:  # a broadcast or a reduce
                counts = rng.sample([9] + [0] * (size - 1), size)
        gaps = {"align": 4, "keeps_own": rng.random() < 0.5} if kind is Kind.ALL_GATHER else {}
        pattern = Pattern(kind, tuple(n * dtype.itemsize for n in counts), dtype, **gaps)
        sent = prove(pattern, algorithm, random_layout(rng, size), piece)
        assert bool(sent) == (size > 1 and any(counts))


@pytest.mark.parametrize("size", range(1, 10))
def test_an_all_to_all_sends_each_part_once(size):
    rng = random.Random(size)
    rows = [tuple(rng.choice([0, 1, 4, 5, 11]) for _ in range(size)) for _ in range(size)]
    patterns = [
        Pattern(Kind.ALL_TO_ALL, column, align=4, sends=row, longest=11)
        for row, column in zip(rows, zip(*rows, strict=True), strict=True)
    ]
    sent = check(patterns, programs(patterns, "linear", on_hosts(size), 4))
    assert sent == Counter({(a, b): rows[a][b] for a in range(size) for b in range(size) if a != b})


@pytest.mark.parametrize("size", [2, 3, 4, 6, 7, 8, 12])
def test_bytes_match_the_formulas(size):
    nbytes, layout = 4 * size, on_hosts(size)
    whole = Pattern(Kind.ALL_REDUCE, (nbytes,))
    for algorithm in ("ring", "linear", "torus", "torus:dimensions=3", "hierarchical"):
        sent = prove(whole, algorithm, layout, piece=2)
        assert by_sender(sent, size) == [2 * nbytes * (size - 1) // size] * size
    assert prove(whole, "tree", layout).total() == 2 * nbytes * (size - 1)
    power = 1 << int(math.log2(size))
    doubled, folded = power * math.log2(power), 2 * (size - power)
    assert prove(whole, "butterfly", layout).total() == nbytes * (doubled + folded)
    for kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
        for algorithm in OTHERS[1:]:
            sent = prove(Pattern(kind, (4,) * size), algorithm, layout)
            assert by_sender(sent, size) == [nbytes * (size - 1) // size] * size
    rooted = Pattern(Kind.ALL_GATHER, (nbytes,) + (0,) * (size - 1))
    by_root = [by_sender(prove(rooted, name, layout), size)[0] for name in OTHERS[1:]]
    assert by_root == [nbytes, nbytes * math.ceil(math.log2(size)), nbytes * (size - 1)]


@pytest.mark.parametrize(
    ("hosts", "hierarchical", "ring"),
    [((4, 4), 1, 1.75), ((2, 2, 2), 4 / 3, 5 / 3), ((3, 1, 2), 4 / 3, 5 / 3)],
)
def test_hierarchical_sends_less_between_hosts_than_a_ring(hosts, hierarchical, ring):
    nbytes, layout = 48, on_hosts(*hosts)
    for algorithm, share in {"hierarchical": hierarchical, "ring": ring}.items():
        sent = prove(Pattern(Kind.ALL_REDUCE, (nbytes,)), algorithm, layout)
        for host in layout.hosts:
            leaving = sum(n for (a, b), n in sent.items() if a in host and b not in host)
            assert leaving == round(share * nbytes)


@pytest.mark.parametrize("hosts", [(1, 1), (2, 2, 2), (3, 1, 2), (4, 4), (1, 1, 1, 1, 1, 1, 1)])
def test_the_cost_model_counts_the_bytes_that_the_schedules_send(hosts):
    nodes = tuple(node for node, count in enumerate(hosts) for _ in range(count))
    network, size = Network(nodes, {}), len(nodes)
    nbytes = 2 * size * len(hosts)
    for kind, algorithm in NAMED:
        rooted = tuple(nbytes * (member == 1) for member in range(size))
        even = (nbytes // size,) * size
        for counts in [(nbytes,)] if kind is Kind.ALL_REDUCE else [even, rooted]:
            pattern, modelled = Pattern(kind, counts), Counter()
            for phase in costs.phases(kind, algorithm, pattern.root, network):
                for sender, receiver, share in phase.edges:
                    modelled[sender, receiver] += share * nbytes
            assert dict(prove(pattern, algorithm, network.layout)) == pytest.approx(dict(modelled))


def test_a_large_array_is_sent_in_pieces_ahead_of_their_receives():
    pattern = Pattern(Kind.ALL_REDUCE, (400,))
    [program, *_] = programs([pattern] * 4, "ring", on_hosts(4), piece=10)
    transfers = [step for step in program if step.code in (Code.SEND, Code.RECEIVE)]
    assert {step.nbytes for step in transfers} == {10}
    ahead = [sum(1 if s.code is Code.SEND else -1 for s in transfers[:n]) for n in range(120)]
    assert max(ahead) >= 6


def test_a_torus_is_as_even_as_its_size_allows():
    sides = [torus_sides(*args) for args in [(12, 2), (8, 3), (7, 2), (1024, 2), (6, 5), (1, 2)]]
    assert sides == [[3, 4], [2, 2, 2], [7], [32, 32], [2, 3], []]


@pytest.mark.parametrize("size", [2, 9, 1024])
def test_greeting_and_closing_take_log_n_rounds_between_the_same_members(size):
    def peers(program):
        steps = list(program)
        takers = {step.target for step in steps if step.code is Code.SEND}
        return takers, {step.source for step in steps if step.code is Code.RECEIVE}

    assert peers(meetings.greet(1, size)) == peers(meetings.close(1, size))
    assert len(peers(meetings.close(1, size))[0]) == math.ceil(math.log2(size))


def nth(program, code, n=0):
    return [place for place, step in enumerate(program) if step.code is code][n]


def drop_a_sum(program):
    at = nth(program, Code.REDUCE, -1)
    program[at : at + 3] = [program[at + 1]._replace(code=Code.COPY, nbytes=program[at].nbytes)]
    program[at] = program[at]._replace(target=5, target_at=0)


def add_twice(program):
    at = nth(program, Code.INPUT)
    program[at + 1] = program[at]


def receive_first(program):
    program.insert(0, program.pop(nth(program, Code.RECEIVE)))


def swap_the_inputs(program):
    at = nth(program, Code.INPUT)
    program[at], program[at + 1] = program[at + 1], program[at]


@pytest.mark.parametrize(
    ("spoil", "members", "complaint"),
    [
        (drop_a_sum, [0], "byte 0 of member 0"),
        (add_twice, [0], "byte 0 of member 0"),
        (receive_first, [0, 1], "wait for ever"),
        (swap_the_inputs, [1], "an order of its own"),
    ],
)
def test_the_checker_notices_a_wrong_schedule(spoil, members, complaint):
    patterns = [Pattern(Kind.ALL_REDUCE, (3,))] * 2
    spoilt = programs(patterns, "butterfly", on_hosts(2), 100)
    for member in members:
        spoil(spoilt[member])
    with pytest.raises(ScheduleError, match=complaint):
        check(patterns, spoilt)
