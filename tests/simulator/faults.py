"""What goes wrong, and when.

A fault waits for a *moment*, such as the third commit or the next `Propose`, and most often strikes
the process whose moment it is. Most faults after the first wait for a moment of the recovery.
"""

import itertools

from actorcomm.protocol.messages import Drain
from tests.simulator.network import CONTROL, PAYLOAD, REJECTS
from tests.simulator.node import FAILURE_TIMEOUT_S, NODE_TIMEOUT_S, SIGKILL, Node
from tests.simulator.oracle import is_quorum

# With the most that may pass before the one that counts.
AT_WORK = {"greets": 40, "holds": 20, "commits": 40, "Welcome": 4, "Append": 30}
AT_WORK |= {"calls": 12, "returns": 12, "has synced": 6}
IN_A_CHANGE = {"Halt": 3, "Report": 3, "Install": 3, "Knock": 1, "Admit": 3, "commits": 12}
IN_A_CHANGE |= {"Append": 8, "Welcome": 1}
IN_A_VOTE = {"Prepare": 3, "Promise": 4, "Propose": 3, "Decided": 2, "Handover": 1}

OF_RANKS = ("kill", "kill", "kill", "crash", "drain", "freeze", "kill_the_actor", "join")
OF_PAYLOADS = ("break_a_link", "keep_breaking_a_link")
OF_PROGRESS = ("stay_away", "stay_away", "hold_the_gil", "be_busy", "suspend_all")
OF_NODES = ("kill_node", "unplug_node", "stop_node", "freeze_node", "join")
OF_LINKS = ("partition", "partition", "cut_one_way", "cut_a_link", "cut_all", "storm")
OF_THE_ARBITER = ("stop_the_arbiter", "slow_the_arbiter", "cut_the_arbiter", "empty_the_arbiter")

BRIEF_S = 0.3  # Four of these are less than op_timeout, and one is more than failure_timeout.
PATIENCE_S = 20.0  # for the job to end, after the last fault


class Faults:
    def __init__(self, world, kinds, count):
        self._world, self._rng, self._oracle = world, world.rng, world.oracle
        self._kinds, self._left = kinds, count
        self.count, self.have_hit_nodes = 0, False
        self.awaited = {}  # how many more of each moment
        self._reprieved = []  # nodes that one more fault could be too much for
        self._await(AT_WORK | IN_A_VOTE if "storm" in kinds and self._chance(0.2) else AT_WORK)

    def _await(self, moments):
        if self._left:
            if moments is IN_A_VOTE and self._world.arbiter is not None:
                moments = moments | {"Offer": 3, "arbitrates": 1}
            name = self._rng.choice([*moments])
            self.awaited = {"returns": self._rng.randint(4, 20)}  # in case the other never comes
            self.awaited[name] = self._rng.randint(1, moments[name])

    def count_down(self, name, subject):
        self.awaited[name] -= 1
        if not self.awaited[name]:
            self.awaited, self._left = {}, self._left - 1
            self._world.after(0, self._strike, subject)

    def _strike(self, subject):
        world, kind = self._world, self._rng.choice(self._kinds)
        nodes = [node for node in world.nodes if not node.is_dead]
        if not nodes:
            return
        if subject.is_dead or self._chance(0.35):
            subject = self._rng.choice(nodes)
        is_of_nodes = kind in (*OF_NODES, *OF_LINKS, *OF_THE_ARBITER, "suspend_all")
        if is_of_nodes:
            target = subject if isinstance(subject, Node) else subject.node
        else:
            ranks = [rank for rank in world.ranks if not rank.is_dead]
            target = subject if subject in ranks else self._rng.choice(ranks or [None])
        if target is not None:
            world.note(target, "IS STRUCK:", kind)
            world.seen[kind] += 1
            world.seen["a fault in a recovery"] += self.count > 0
            self.count += 1
            if is_of_nodes and kind not in ("join", *OF_THE_ARBITER):
                self._disturb_nodes(kind)
            getattr(self, kind)(target)
            self._last_until(0)
        recovery = IN_A_VOTE if is_of_nodes and self._chance(0.7) else IN_A_CHANGE
        self._await(recovery if self._chance(0.8) else AT_WORK)

    def _disturb_nodes(self, kind):
        self._oracle.harm(self._reprieved)
        self._is_first, self.have_hit_nodes = not self.have_hit_nodes, True
        self._oracle.may_time_out |= self._world.is_impatient and kind != "suspend_all"

    def _harm(self, nodes, is_brief=False):
        if is_brief and self._is_first:
            self._reprieved = nodes
        else:
            self._oracle.harm(nodes)

    def _last_until(self, seconds):
        agenda = self._world.agenda
        agenda.deadline = max(agenda.deadline, agenda.now + seconds + PATIENCE_S)
        return seconds

    def _chance(self, probability):
        return self._rng.random() < probability

    def _outage_s(self):
        """Brief, about the timeout, until the others have gone on, or until it has given up."""
        seconds = self._rng.choice([0.4, 0.95, 1.2, 1.8, 3.5]) + 0.1 * self._rng.random()
        self._world.note("it", "lasts", seconds)
        return self._last_until(seconds * NODE_TIMEOUT_S)

    # Of a rank.

    def kill(self, rank):
        rank.is_harmed = True
        rank.die(-SIGKILL)

    def crash(self, rank):
        rank.is_harmed = True
        rank.after(0, rank.crash)

    def drain(self, rank):
        if rank.engine is not None:
            rank.inbox.send(Drain())

    def kill_the_actor(self, rank):
        rank.after(0, rank.restart_actor)

    def freeze(self, rank):
        seconds = FAILURE_TIMEOUT_S * self._rng.choice([0.8, 1.01, 6])
        is_watched = rank.member in rank.node.watched
        rank.pause(seconds if is_watched else min(seconds, BRIEF_S))
        if seconds > FAILURE_TIMEOUT_S and is_watched:
            rank.is_harmed = "frozen"
            rank.node.after(FAILURE_TIMEOUT_S, rank.node.miss, rank)
            if seconds > 2 * FAILURE_TIMEOUT_S:
                self._world.after(seconds, self._oracle.has_thawed, rank)

    def break_a_link(self, rank):
        for peer in self._peer_elsewhere(rank):
            for medium in self._world.media.values():
                medium.broken |= {(rank, peer), (peer, rank)}
            if self._world.seen["break_a_link"] > 2:  # They might all strike one operation.
                self._oracle.may_time_out = True

    def keep_breaking_a_link(self, rank):
        for peer in self._peer_elsewhere(rank):
            for one, other in ((rank, peer), (peer, rank)):
                one.bad_links.add(other)
                one.is_harmed = one.is_harmed or "unreachable"

    def _peer_elsewhere(self, rank):
        peers = [each for each in self._world.ranks if each.node is not rank.node]
        return self._rng.sample(peers, min(1, len(peers)))

    def be_busy(self, rank):
        rank.pause(BRIEF_S)

    def stay_away(self, rank):
        rank.is_harmed = rank.is_harmed or "absent"
        rank.absence_s = self._last_until(4 * self._world.op_timeout)

    def hold_the_gil(self, rank):
        rank.is_harmed = rank.is_harmed or "absent"
        seconds = self._last_until(4 * self._world.op_timeout)
        self._world.after(seconds, self._oracle.has_come_back, rank)
        rank.pause(seconds)

    # Of a node.

    def join(self, node):
        self._world.add_node(self._rng.randint(0, 2))

    def kill_node(self, node):
        node.is_killed = True
        self._harm([node])
        node.die()

    def unplug_node(self, node):
        node.is_unplugged = True
        self.kill_node(node)

    def stop_node(self, node):
        self._reprieved = [node]
        if self._world.network.loss or not self._is_first:  # Its last word may be lost.
            self._harm([node])
        node.after(0, node.interrupt)

    def freeze_node(self, node):
        """Its ranks go on, unless the whole host is frozen."""
        seconds = self._outage_s()
        self._harm([node], seconds < 0.6)
        for process in [node, *node.ranks.values()] if self._chance(0.4) else [node]:
            process.pause(seconds)

    def suspend_all(self, node):
        nodes, seconds = self._world.nodes, self._last_until(3 * self._world.op_timeout)
        self._harm(nodes, is_brief=True)
        for each in nodes:
            own_s = seconds + BRIEF_S * self._rng.random()
            for process in [each, *each.ranks.values()]:
                process.pause(own_s)

    # Of the network.

    def _split(self, node, directions):
        nodes, voters, seconds = self._world.nodes, self._oracle.voters, self._outage_s()
        others = self._rng.sample(nodes, self._rng.randint(0, len(nodes) // 2))
        hosts = {each.host for each in (node, *others)}
        sides = [[each for each in nodes if (each.host in hosts) is flag] for flag in (True, False)]
        outward = [*itertools.product(*sides)]
        self._world.note(sides[0], "are cut from", sides[1])
        layers = self._rng.choice([[CONTROL], [CONTROL, PAYLOAD], [CONTROL, PAYLOAD]])
        layers += [REJECTS] * self._chance(0.25)
        pairs = [pair[::direction] for pair in outward for direction in directions]
        self._world.network.cut(layers, pairs, seconds)
        if seconds > 3.5 and self._is_first and self._oracle.is_settled:
            self._world.after(seconds - 0.01, self._check_cut, self.count, *sides)
        is_brief = seconds < 0.6 and REJECTS not in layers
        self._harm(sides[bool(voters) and is_quorum(voters, sides[0])], is_brief)
        if self._world.arbiter and (
            REJECTS in layers or not (self._is_first and self._oracle.is_settled)
        ):
            self._harm(nodes)  # Either side may get to the arbiter first.

    def _check_cut(self, count, *sides):
        if count == self.count:
            self._oracle.has_been_cut_for_long(sides)

    def partition(self, node):
        self._split(node, (1, -1))

    def cut_one_way(self, node):
        self._split(node, self._rng.choice([(1,), (-1,)]))

    def cut_a_link(self, node):
        ends, seconds = [node, self._rng.choice(self._world.nodes)], self._outage_s()
        pairs = self._rng.choice([[ends], [ends[::-1]], [ends, ends[::-1]]])
        self._world.note(pairs, "are cut")
        if ends[0].host != ends[1].host:
            self._world.network.cut([CONTROL, PAYLOAD], pairs, seconds)
            self._harm(ends, seconds < 0.6)

    def cut_all(self, node):
        nodes, seconds = self._world.nodes, self._outage_s()
        pairs = [(a, b) for a in nodes for b in nodes if a.host != b.host]
        self._world.network.cut([CONTROL, PAYLOAD], pairs, seconds)
        # The first of two is a quorum by itself. Of more, none is, so all have to wait.
        is_stalemate = len(self._oracle.voters) > 2 and self._oracle.is_settled
        is_stalemate &= not (self._world.network.loss or self._world.arbiter)
        self._harm(nodes, seconds < (2.0 if is_stalemate else 0.6))

    def storm(self, node):
        self._harm(self._world.nodes)
        self._oracle.may_fail = True
        self._world.network.storms += 1
        links, seconds = itertools.permutations(self._world.nodes, 2), self._outage_s() + 0.5
        self._world.network.cut([CONTROL], [link for link in links if self._chance(0.25)], seconds)
        self._world.after(seconds, self._calm_down)

    def _calm_down(self):
        self._world.network.storms -= 1

    # Of the arbiter, which the job needs only when it loses a node.

    def _harm_the_arbiter(self):
        self._world.arbiter.is_harmed = True
        self._oracle.harm([])
        return self._world.arbiter

    def stop_the_arbiter(self, node):
        self._cut_from_the_arbiter(self._world.nodes, (1, -1))

    def cut_the_arbiter(self, node):
        self._cut_from_the_arbiter([node], self._rng.choice([(1,), (-1,), (1, -1)]))

    def _cut_from_the_arbiter(self, nodes, directions):
        arbiter = self._harm_the_arbiter()
        pairs = [(node, arbiter)[::direction] for node in nodes for direction in directions]
        self._world.network.cut([CONTROL], pairs, self._outage_s())

    def slow_the_arbiter(self, node):
        self._harm_the_arbiter().pause(self._outage_s())

    def empty_the_arbiter(self, node):
        if not (arbiter := self._harm_the_arbiter()).was_emptied:
            arbiter.standing, arbiter.was_emptied = None, True
