"""Whole jobs, with ranks that die at random and messages that are delayed at random."""

import random
from collections import Counter

import pytest

from actorcomm.protocol import messages
from actorcomm.protocol.actions import Kill, Send, Spawn
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import Terms
from tests.protocol.model_rank import Rank

MAX_EVENTS = 20_000


class World:
    def __init__(self, size, restarts):
        self.job, self.ranks, self.spawned = Job(size, restarts), {}, Counter()
        self.views, self.settled, self.arrivals, self.commits = {}, {}, Counter(), Counter()
        self.work_left = 10 * size
        self.act(self.job.start())

    def connect(self, member):
        assert self.job.objection(member, Terms()) is None
        self.act(self.job.connect(member, Terms()))

    def receive(self, member, message):
        self.act(self.job.receive(member, message))

    def exited(self, member, code):
        self.act(self.job.exited(member, code))

    def act(self, actions):
        for action in actions:
            match action:
                case Spawn(member):
                    assert member.rank not in {living.rank for living in self.ranks}
                    assert member.incarnation == self.spawned[member.rank] <= self.job.restarts
                    assert member.incarnation == 0 or self.commits
                    self.spawned[member.rank] += 1
                    self.ranks[member] = Rank(self, member)
                case Kill(member):
                    assert self.ranks[member].view is None  # Only a waiting replacement.
                    self.ranks[member].die()
                case Send(member, message) if member in self.ranks:
                    if isinstance(message, messages.Install):
                        view = message.view
                        assert self.views.setdefault(view.number, view) == view
                        assert list(view.ranks) == sorted(set(view.ranks))
                    self.ranks[member].inbox.append(message)


def play(seed):
    rng = random.Random(seed)
    world, harm, harmed = (
        World(rng.randint(1, 5), rng.randint(0, 2)),
        rng.choice([0, 0.01, 0.05]),
        0,
    )
    for _ in range(MAX_EVENTS):
        if not world.ranks:
            break
        rank = rng.choice(list(world.ranks.values()))
        if rng.random() < harm and not rank.ending:
            harmed += 1
            crashes = rank.connected and not rank.leaving and rng.random() < 0.5
            rank.leave("ValueError") if crashes else rank.die()
        elif moves := rank.moves():
            rng.choice(moves)()
        if harmed == 4:  # From here on, only the protocol can end the job.
            harm = 0
    assert world.job.ended, f"seed {seed} hangs"
    if not harmed:
        assert world.job.exit_code == 0
    if world.work_left > 0:
        assert world.job.exit_code in (1, 137)
    return world


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_ranks_agree_and_the_job_ends_whatever_the_order_of_events(first_seed):
    worlds = [play(seed) for seed in range(first_seed, first_seed + 200)]
    views = [view for world in worlds for view in world.views.values()]
    assert any(member.incarnation == 2 for view in views for member in view.members)
