"""One life of one node: the real replica, with all the protocol that it drives.

What stands in for `node.delegate`, `node.participant` and `node.ranks` is here.
"""

import signal

from actorcomm.protocol import actions, events, messages, orders
from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.epochs import Application, Handover
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.replica import Post, Replica
from tests.simulator.agenda import Process
from tests.simulator.rank import Rank

NODE_TIMEOUT_S, FAILURE_TIMEOUT_S = 1.0, 0.25
TICK_S, JOIN_TIMEOUT_S, GRACE_S = 0.1, 3.0, 1.0
SIGKILL, SIGTERM = int(signal.SIGKILL), int(signal.SIGTERM)


class Node(Process):
    def __init__(self, world, ranks, host=None):
        super().__init__(world)
        self.number = len(world.nodes)
        self.host = self.number if host is None else host
        self.token, self.address = f"token {self.number}", Address("host", self.number)
        world.nodes.append(self)
        terms = NodeTerms(node_timeout=NODE_TIMEOUT_S, arbiter=world.arbiter is not None)
        self.joining = events.Joining(ranks, self.address, terms)
        self.replica, self.end, self.fate = None, None, "member"
        self.is_killed = self.is_unplugged = self.is_interrupted = False
        self.ranks, self.watched, self._stateful = {}, set(), set()
        self._is_stopping = False
        self._accepted, self._doomed, self._epoch = set(), set(), None
        self._waited_s = 0.0  # to get in, for the first ranks, or for a quorum
        self.after(0, self._tick)

    def __repr__(self):
        return f"node {chr(ord('A') + self.number)}"

    def found(self, start_ranks, restarts, min_ranks):
        coordinator = Coordinator(self.joining.terms, start_ranks, restarts, min_ranks)
        self.replica = Replica.found(self.token, self.address, self.joining, coordinator)
        if self.world.arbiter is not None:
            self.world.arbiter.standing = self.replica.epoch

    def die(self):
        if not self.is_dead:
            self.is_dead = True
            self.world.moment("ends", self, self.end)
            for rank in self.ranks.values():
                self.world.after(self.world.lag(self.world.pipe_s), rank.die, -SIGKILL)

    def interrupt(self):
        if self.replica is None or self.fate != "member":
            self._give_up()
        elif not self.is_interrupted:
            self.is_interrupted = True
            self._signal_ranks(SIGTERM)
            self._submit(events.Interrupted(SIGTERM))

    def _give_up(self):
        self.world.oracle.harm([self])
        self.die()

    # The other nodes.

    def _tick(self):
        replica = self.replica
        self.after(TICK_S, self._tick)
        is_gathering = replica is not None and replica.leads and replica.coordinator.is_gathering
        is_waiting = replica is None or is_gathering or self.fate == "no quorum"
        self._waited_s = self._waited_s + TICK_S if is_waiting else 0.0
        if self._waited_s > JOIN_TIMEOUT_S and is_gathering and self.fate == "member":
            self.world.oracle.gives_up_gathering(self)
            replica.submit(events.GaveUp(JOIN_TIMEOUT_S))
            self._waited_s = 0.0
        if self._waited_s > JOIN_TIMEOUT_S:
            self._give_up()
        elif replica is None:
            self._apply()
        elif self.fate != "evicted":
            is_racing = self.world.network.storms and self.world.rng.random() < 0.3
            replica.tick(NODE_TIMEOUT_S if is_racing else TICK_S)
            self._act()

    def _apply(self, was_called_back=False):
        application = Application("", self.token, self.address, self.joining, was_called_back)
        members = [node for node in self.world.nodes if node.replica and not node.is_dead]
        for node in members:
            if node.replica.leads:
                self.world.network.carry(self, node, node._consider, application)
        if not members:
            self.die()

    def _consider(self, application):
        applicant = self.world.nodes[application.address.port]
        if self.replica.leads and self.fate != "evicted":
            if self.replica.admit(application):
                applicant.after(0, applicant._be_refused)
            self._act()

    def _be_refused(self):
        if self.replica is None:
            self._give_up()

    def hear(self, envelope):
        self.world.note(self, "hears", envelope)
        if self.replica is not None:
            self.replica.hear(envelope)
        elif isinstance(envelope.word, Handover):
            self.replica = Replica.join(self.token, envelope.word)
        else:
            self._apply(was_called_back=True)
            return
        self._act()

    def hear_arbiter(self, answer):
        self.world.note(self, "hears", answer)
        self.replica.arbitrated(*answer)
        self._act()

    def refused(self, token):
        self.replica.refused(token)
        self._act()

    def _submit(self, event):
        self.replica.submit(event)
        self._act()

    def _act(self):
        world, replica = self.world, self.replica
        if self.fate == "evicted":
            return
        effects = replica.take_effects()
        if replica.epoch is not self._epoch:
            self._epoch = replica.epoch
            world.oracle.knows(self, replica.epoch)
        for effect in effects:
            if type(effect) is Post:
                world.moment(type(effect.envelope.word).__name__, self)
                world.network.post(self, world.nodes[effect.to.address.port], effect.envelope)
            elif type(effect) is Offer:
                world.moment("Offer", self)
                world.network.carry(self, world.arbiter, world.arbiter.take, (self, effect))
            else:
                self._obey(effect)
        if replica.fate != self.fate:
            self.fate = replica.fate
            world.moment(self.fate, self)
            if self.fate in ("no quorum", "evicted"):
                self._be_cut_off()
        if self.fate == "no quorum" and replica.is_hopeless:
            self.after(0.05, self._give_up)

    def _be_cut_off(self):
        self.world.oracle.is_cut_off(self)
        news = messages.CutOff(self.fate == "evicted", self.fate)
        self._doomed = set(self.ranks)
        for rank in self.ranks.values():
            rank.inbox.send(news if rank.member in self._accepted else messages.Rejected(self.fate))
            self.after(GRACE_S, rank.die, -SIGKILL)
        self._end_if_done()

    def _end_if_done(self):
        is_out = self.fate == "evicted" or (self.fate == "no quorum" and self.is_interrupted)
        if is_out and not self.ranks and not self.is_dead:
            self._give_up()
            if self.host == self.number and not self.is_interrupted:
                self.world.after(0.1, self.world.add_node, self.joining.ranks, self.host)

    # Its own ranks.

    def _obey(self, order):
        world = self.world
        match order:
            case orders.Deliver(members, message):
                world.oracle.delivers(self, members, message)
                for member in members:
                    if member in self._accepted:
                        self.ranks[member].inbox.send(message)
            case orders.Accept(call) if world.ranks[call].member in self.ranks:
                self._accepted.add(world.ranks[call].member)
                self.watched.add(world.ranks[call].member)
            case orders.Reject(call, reason):
                world.ranks[call].inbox.send(messages.Rejected(reason))
            case actions.Spawn(member):
                self.ranks[member] = rank = Rank(self, member)
                if self._is_stopping:
                    rank.is_harmed = True
                    rank.die(-SIGTERM)
            case actions.Kill(member) if member in self.ranks:
                world.oracle.kills(self, rank := self.ranks[member])
                world.after(world.lag(world.pipe_s), rank.die, -SIGKILL)
            case actions.Say(text):
                world.oracle.says(self, text)
            case orders.Signal(number):
                self._signal_ranks(number)
            case orders.End():
                self.end = order
                self.die()

    def _signal_ranks(self, number):
        if self._is_stopping and number != SIGKILL:
            return
        self._is_stopping = True
        for rank in self.ranks.values():
            if number == SIGTERM and rank.member in self._stateful & self.watched:
                rank.inbox.send(messages.Drain())
            else:
                rank.is_harmed = True
                self.world.after(self.world.lag(self.world.pipe_s), rank.die, -number)

    def hello(self, rank):
        self.after(self.world.lag(self.world.pipe_s), self._greet, rank)

    def _greet(self, rank):
        if rank.member not in self._doomed:
            terms = messages.Terms(self.world.on_failure)
            self._submit(events.Calling(rank.number, rank.member, terms, FAILURE_TIMEOUT_S))

    def hear_rank(self, rank, message):
        if rank.member in self._accepted:
            if isinstance(message, messages.Stateful):
                self._stateful.add(rank.member)
            elif isinstance(message, messages.Leave):
                self.watched.discard(rank.member)
                if rank.member in self._doomed:
                    rank.inbox.send(messages.Farewell())
            self._submit(events.Heard(rank.member, message))

    def miss(self, rank):
        """It has given no sign of life."""
        if rank.member in self.watched:
            self._submit(events.Silent(rank.member, FAILURE_TIMEOUT_S))

    def reap(self, rank, code):
        del self.ranks[rank.member]
        self._accepted.discard(rank.member)
        self.watched.discard(rank.member)
        self._submit(events.Exited(rank.member, code))
        self._end_if_done()
