"""Whole jobs, with ranks that die at random and messages that are delayed at random."""

import random
from collections import Counter, deque

import pytest

from actorcomm.protocol import messages
from actorcomm.protocol.actions import Kill, Send, Spawn
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import JOB, Progress, Terms

MAX_EVENTS = 20_000


class Rank:
    """A process. Each direction of its link keeps its order, and loses all when it exits."""

    def __init__(self, world, member):
        self.world, self.member = world, member
        self.inbox, self.outbox = deque(), deque()
        self.connected = self.halted = self.asked = self.leaving = self.knocking = False
        self.view, self.doors, self.committed, self.held = None, (), 0, 0
        self.code, self.ending = 0, False

    def moves(self):
        if self.ending:
            return [self.exit]
        if not self.connected:
            return [self.connect]
        moves = [self.hear] * bool(self.inbox) + [self.be_heard] * bool(self.outbox)
        if self.view is not None and not (self.halted or self.asked or self.leaving):
            moves.append(self.work)
        return moves

    def connect(self):
        assert self.world.job.objection(self.member, Terms()) is None
        self.connected = True
        self.world.act(self.world.job.connect(self.member, Terms()))

    def be_heard(self):
        self.world.act(self.world.job.receive(self.member, self.outbox.popleft()))

    def work(self):
        """Arrive at an exchange, hold it once all have arrived, and then commit it."""
        world, view = self.world, self.view
        if self.held > self.committed:
            self.committed += 1
            world.work_left -= 1
            world.commits[view.number, self.member] = self.committed
            self.outbox.append(messages.Stateful())
        elif world.work_left <= 0:
            self.leave(None)
        elif self.doors:
            self.asked = True
            self.outbox.append(messages.Admit(view.number, self.doors[0]))
        else:
            world.arrivals[view.number, self.member] = self.committed + 1
            self.look_for_peers()

    def look_for_peers(self):
        arrivals, view = self.world.arrivals, self.view
        if all(arrivals[view.number, peer] > self.held for peer in view.members):
            self.held += 1

    def leave(self, error):
        number = self.view.number if self.view else 0
        self.leaving, self.code = True, int(error is not None)
        self.outbox.append(
            messages.Leave(number, (Progress(self.committed, self.held),), number, error)
        )

    def hear(self):
        match self.inbox.popleft():
            case messages.Farewell():
                assert self.leaving
                self.ending = True
            case _ if self.leaving:
                pass
            case messages.Welcome(late=True):
                self.outbox.append(messages.Knock("door"))
            case messages.Waiting(doors):
                self.doors = doors
            case messages.NoHolder():
                self.leave("StateLost")
            case messages.Halt(number):
                assert (number, self.halted) == (self.view.number, False)
                self.halted = True
                self.look_for_peers()
                self.outbox.append(messages.Report(number, (Progress(self.committed, self.held),)))
            case messages.Install(view, by_group):
                settled = dict(by_group).get(JOB, 0)
                if self.view is not None:
                    assert (self.halted, view.number) == (True, self.view.number + 1)
                    self.look_for_peers()  # One may have come, and committed, since the report.
                    # It takes nothing back, asks for nothing that is not here, and all agree.
                    assert self.committed <= settled <= self.held
                    assert self.world.settled.setdefault(view.number, settled) == settled
                assert self.member in view.members
                self.view, self.committed, self.held = view, 0, 0
                self.halted = self.asked = False

    def die(self):
        self.ending, self.code = True, -9

    def exit(self):
        del self.world.ranks[self.member]
        self.world.act(self.world.job.exited(self.member, self.code))


class World:
    def __init__(self, size, restarts):
        self.job, self.ranks, self.spawned = Job(size, restarts), {}, Counter()
        self.views, self.settled, self.arrivals, self.commits = {}, {}, Counter(), Counter()
        self.work_left = 10 * size
        self.act(self.job.start())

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
