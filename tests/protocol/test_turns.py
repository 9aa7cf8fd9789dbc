"""Ranks that arrive at their groups' calls in any order all get through, one call at a time."""

import random

import pytest

from actorcomm.protocol.turns import Turns


@pytest.mark.parametrize("seed", range(200))
def test_every_call_gets_the_turn_on_all_of_its_members_at_once(seed):
    rng, ranks = random.Random(seed), [Turns() for _ in range(5)]
    groups = {f"g{n}": rng.sample(ranks, rng.randint(2, 5)) for n in range(6)}
    left = dict.fromkeys(groups, 3)
    stamps, decided = {name: {} for name in groups}, {name: set() for name in groups}
    running = {}
    while any(left.values()):
        moves = []
        for name, members in ((name, groups[name]) for name in groups if left[name]):
            moves += [("propose", name, rank) for rank in members if rank not in stamps[name]]
            if len(stamps[name]) == len(members):
                moves += [("decide", name, rank) for rank in members if rank not in decided[name]]
            for rank in decided[name]:
                if rank.is_next(name):
                    assert running.setdefault(rank, name) == name
            if all(running.get(rank) == name for rank in members):
                moves.append(("end", name, None))
        assert moves, "the calls wait for each other"
        move, name, rank = rng.choice(moves)
        if move == "propose":
            stamps[name][rank] = rank.propose(name)
        elif move == "decide":
            rank.decide(name, max(stamps[name].values()))
            decided[name].add(rank)
        else:
            for rank in groups[name]:
                rank.end(running.pop(rank))
            stamps[name], decided[name], left[name] = {}, set(), left[name] - 1
