"""Judges a job by what its scripts and its operator could see, and by the faults that were dealt.

It calls none of the code that it judges.
"""

from collections import Counter, defaultdict

import numpy as np

from actorcomm.errors import Drained, MembershipChanged, Mismatch, StateLost
from actorcomm.protocol import messages
from tests.simulator.promises import (
    ALL_OR_NOTHING,
    BUSY_IS_NOT_DEAD,
    NO_SILENT_HANG,
    NO_SPECIAL_RANK,
    ONE_JOB,
    require,
)

LONGEST_WAIT = 3.5  # in op_timeouts, for a rank that is absent


def is_quorum(nodes, voters):
    count = sum(node in voters for node in nodes)
    return count > len(nodes) / 2 or (count == len(nodes) / 2 and nodes[0] in voters)


class Oracle:
    def __init__(self, world):
        self._world, self._seen = world, world.seen
        self.voters = []  # the nodes of the newest epoch
        self.may_fail = False  # The faults have left no quorum, at some time.
        self.may_time_out = False  # They can keep a rank waiting for one that is not to blame.
        self._epochs, self._views = {}, {}
        self._outcomes, self._voters_of = defaultdict(list), {}
        self._holders, self._dismissed, self._late_steps = [], set(), Counter()
        self._offered, self._warnings = [], 0
        self._changed_at = 0.0

    # What the faults allow.

    def harm(self, nodes):
        for node in nodes:
            node.is_harmed = True
        healthy = [node for node in self._world.nodes if not node.is_harmed]
        # A node can be an epoch behind, and then has to find its quorum there.
        for voters in filter(None, [self.voters, *map(self._voters_of.get, healthy)]):
            if self._world.arbiter is None:
                self.may_fail |= not is_quorum(voters, healthy)
            elif self._world.arbiter.is_harmed:
                self.may_fail |= any(node.is_harmed for node in voters)
            elif any(node.is_harmed and not node.is_dead for node in voters):
                # With no quorum left, a side that is cut off may get to the arbiter first.
                self.may_fail |= self._world.network.is_split and not is_quorum(voters, healthy)

    @property
    def is_settled(self):
        """Whether all nodes are in the newest epoch, and know it."""
        return all(self._voters_of.get(node) == self.voters for node in self._world.nodes)

    def _is_spared(self, rank):
        return not (self.may_fail or rank.is_harmed or rank.node.is_harmed)

    # What nodes do.

    def knows(self, node, epoch):
        self._world.note(node, "begins", epoch)
        self._voters_of[node] = self._nodes_of(epoch)
        self.is_decided(epoch)

    def is_decided(self, epoch):
        if epoch.number not in self._epochs:
            self._epochs[epoch.number], self.voters = epoch, self._nodes_of(epoch)
            self.harm([])
        require(
            self._epochs[epoch.number] == epoch, ONE_JOB, "there are two epochs {}", epoch.number
        )

    def _nodes_of(self, epoch):
        return [self._world.nodes[seat.address.port] for seat in epoch.seats]

    def is_cut_off(self, node):
        is_over = any(each.end and not each.replica.coordinator.nodes for each in self._world.nodes)
        is_due = self.may_fail or node.is_harmed or is_over
        require(is_due, NO_SPECIAL_RANK, "{} was with a quorum, but is told {}", node, node.fate)
        self.harm([node])

    def has_been_cut_for_long(self, sides):
        """By now at most one side may think that it is the job, and that must be the job."""
        unaware = [[n for n in side if n.fate == "member" and not n.is_dead] for side in sides]
        if self._world.arbiter is None:  # With one, a side waits longer.
            require(not all(unaware), ONE_JOB, "neither of {} has been told of a long cut", unaware)
        self._seen["a long cut"] += 1

    def gives_up_gathering(self, node):
        if node not in self.voters:  # It is evicted, and unaware, so its word will never count.
            return
        ready = [rank for rank in self._world.ranks if self._is_at_work(rank)]
        if self._world.network.is_split:  # A cut can hold up a newcomer until the time is over.
            ready = [rank for rank in ready if rank.welcome]
        is_short = len(ready) < self._world.min_ranks or not self._world.ranks
        require(is_short, NO_SILENT_HANG, "{} gives up waiting for ranks, with {}", node, ready)
        self._seen["gave up below --min-ranks"] += bool(self._world.ranks)
        self.may_fail = True

    def delivers(self, node, members, message):
        if isinstance(message, messages.Install):
            view = message.view
            if view.number not in self._views:
                self._views[view.number], self._changed_at = view, self._world.agenda.now
            require(
                self._views[view.number] == view, ONE_JOB, "there are two views {}", view.number
            )
        elif isinstance(message, messages.Halt):
            self._changed_at = self._world.agenda.now
        elif isinstance(message, messages.Farewell):
            self._dismissed.update(members)

    def says(self, node, text):
        self._world.note(node, "says", text)
        self._warnings += "has waited" in text

    def kills(self, node, rank):
        self._world.note(node, "kills", rank)
        is_member = any(rank.member in view.members for view in self._views.values())
        if not is_member and not any(map(self._is_at_work, self._holders)):
            self._seen["a newcomer was not needed"] += 1
        elif not self.may_time_out:
            require(not self._is_spared(rank), BUSY_IS_NOT_DEAD, "{} is killed for nothing", rank)
            if rank.is_harmed == "absent":
                require(self._warnings, NO_SILENT_HANG, "{} is killed with no warning", rank)
            self._seen[f"removed as {rank.is_harmed}"] += 1
        rank.is_harmed = True

    def _is_at_work(self, rank):
        return self._is_spared(rank) and rank.ending is None and not rank.is_leaving

    # What ranks do.

    def has_thawed(self, rank):
        is_watched = rank.member in rank.node.watched and not rank.is_dead
        is_due = is_watched and not self._world.faults.have_hit_nodes
        require(not is_due, BUSY_IS_NOT_DEAD, "{} was frozen for long, and still lives", rank)

    def has_come_back(self, rank):
        world = self._world
        if rank.is_dead or world.faults.have_hit_nodes:
            return
        for other in filter(self._is_at_work, self._holders):
            if other.waits_since is not None and not other.pauses:
                waited = world.agenda.now - max(other.waits_since, self._changed_at)
                is_in_time = waited < LONGEST_WAIT * world.op_timeout
                require(is_in_time, NO_SILENT_HANG, "{} still waits for {}", other, rank)

    def syncs(self, rank, state):
        if not rank.welcome.late and not state["round"]:
            self._holders.append(rank)
        if rank in self._holders:
            self._offered.append(state)

    def has_synced(self, rank, state, members):
        self._world.moment("has synced", rank, (state, members))
        require(
            state in self._offered, ALL_OR_NOTHING, "{} has a state that is not the job's", rank
        )
        if rank not in self._holders:
            self._holders.append(rank)
            self._seen["a replacement" if rank.member.incarnation else "a new rank"] += 1
        self._record(rank, f"sync {state['round']}", (state, members))

    def has_stepped(self, rank):
        if rank.view + 1 in self._views and not self._has_survived(rank, rank.view):
            self._late_steps[rank] += 1
            self._seen["a last result"] += 1
            require(self._late_steps[rank] < 2, ONE_JOB, "{} goes on outside the job", rank)

    def has_returned(self, rank, call, result, contributors):
        self._world.moment("returns", rank, (call, result, contributors))
        is_whole = contributors == call.ranks
        may_shrink = self._world.on_failure == "shrink" and call.kind != "all_to_all"
        is_rooted = call.kind in ("broadcast", "reduce")
        is_fit = is_whole or (may_shrink and (call.root in contributors or not is_rooted))
        require(is_fit, ALL_OR_NOTHING, "{} commits {} from only {}", rank, call, contributors)
        self._seen["shrunk"] += not is_whole
        if call.kind == "mismatch":
            is_alike = call.root not in contributors or len(contributors) == 1
            require(is_alike, NO_SILENT_HANG, "{} misses the mismatch in {}", rank, call)
        if call.kind != "barrier" and (call.kind != "reduce" or rank.member.rank == call.root):
            givers = [call.root] if call.kind == "broadcast" else sorted(contributors)
            rows = np.asarray(result).reshape(-1, 2).tolist()
            bits, tags = map(sum, zip(*rows, strict=True))
            found = [each.member.rank for each in self._world.ranks if bits >> each.number & 1]
            is_right = sorted(found) == givers and tags == call.tag * len(givers)
            require(is_right, ALL_OR_NOTHING, "{} gets {} from {}", rank, rows, call)
        self._record(rank, call, contributors)

    def has_raised(self, rank, call, error, x):
        self._world.moment("raises", rank, (call, error))
        require(x == [1 << rank.number, call.tag], ALL_OR_NOTHING, "{} finds x changed", rank)
        self._seen[type(error).__name__] += 1
        if isinstance(error, Mismatch):
            require(call.kind == "mismatch", ALL_OR_NOTHING, "{} is out of step: {}", rank, error)
            names_both = "all_gather" in str(error) and "all_reduce" in str(error)
            require(names_both, NO_SILENT_HANG, "a mismatch names one side: {}", error)
        elif isinstance(error, MembershipChanged):
            require(error.lost, ALL_OR_NOTHING, "{} raises, though nobody is lost", rank)
        self._record(rank, call, type(error).__name__)

    def script_has_ended(self, rank):
        ending = rank.ending
        self._world.note(rank, "ends with", ending)
        self._seen[ending if isinstance(ending, str) else type(ending).__name__] += 1
        if isinstance(ending, StateLost):
            lives = any(map(self._is_at_work, [each for each in self._holders if each is not rank]))
            is_lost = not lives and (rank not in self._holders or not self._is_spared(rank))
            require(is_lost, NO_SPECIAL_RANK, "{} finds the state lost, but a holder lives", rank)
        elif isinstance(ending, Mismatch | MembershipChanged):
            require(False, ALL_OR_NOTHING, "{} is out of step: {}", rank, ending)
        elif ending != "finished" and not isinstance(ending, Drained):
            require(not self._is_spared(rank), NO_SPECIAL_RANK, "{} fails: {!r}", rank, ending)

    def _record(self, rank, what, outcome):
        self._outcomes[what].append((rank, rank.view, outcome))

    def _has_survived(self, rank, view):
        """Whether the job must stand by what this rank did in that view."""
        following = self._views.get(view + 1)
        return following is None or rank.member in following.members

    # At the end.

    def compare_outcomes(self):
        for what, outcomes in self._outcomes.items():
            if any(outcome != outcomes[0][2] for _, _, outcome in outcomes):
                self._seen["a result was discarded"] += 1
                binding = [
                    (rank, outcome)
                    for rank, view, outcome in outcomes
                    if self._has_survived(rank, view) or rank.member in self._dismissed
                ]
                is_agreed = all(outcome == binding[0][1] for _, outcome in binding)
                require(is_agreed, ALL_OR_NOTHING, "survivors differ on {}: {}", what, binding)

    def conclude(self, has_ended):
        world = self._world
        self.compare_outcomes()
        living = [each for each in (*world.nodes, *world.ranks) if not each.is_dead]
        require(has_ended, NO_SILENT_HANG, "the faults are over, but {} never end", living)
        for rank in filter(self._is_spared, self._holders):
            is_done = rank.ending == "finished" or isinstance(rank.ending, Drained)
            require(is_done, NO_SPECIAL_RANK, "{} had a quorum, but did not finish", rank)
        codes = {node.end.code for node in world.nodes if node.end and node.end.code != 2}
        if not any(
            rank.ending == "finished" or type(rank.ending) is Drained for rank in world.ranks
        ):
            require(0 not in codes, NO_SILENT_HANG, "the job failed, but a node exits with 0")
        elif not world.faults.count:
            require(
                codes == {0}, NO_SPECIAL_RANK, "nothing went wrong, but the codes are {}", codes
            )
        elif world.nodes[0].is_killed:
            self._seen["outlived the founder"] += 0 in codes
