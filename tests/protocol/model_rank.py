"""A rank for the seeded tests, which makes one move at a time."""

from collections import deque

from actorcomm.protocol import messages
from actorcomm.protocol.messages import JOB, Progress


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
        self.connected = True
        self.world.connect(self.member)

    def be_heard(self):
        self.world.receive(self.member, self.outbox.popleft())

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
        self.world.exited(self.member, self.code)
