import signal

import pytest

from actorcomm.cluster import wire
from actorcomm.protocol import events, messages
from actorcomm.protocol.actions import Kill, Retire, Say, Spawn
from actorcomm.protocol.coordinator import MAX_NODES, MAX_RANKS, Coordinator
from actorcomm.protocol.job import Job
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.messages import Install, Member, Terms, View
from actorcomm.protocol.orders import Deliver, Directory, End, Order, Reject, Signal

A, B, C, D = (Member(rank, 0) for rank in range(4))


def joining(ranks, **terms):
    return events.Joining(ranks, Address("host", 1), NodeTerms(**terms))


class Play:
    """Nodes with these many ranks, which answer a halt at once. All orders cross the wire."""

    def __init__(self, *counts, min_ranks=None, connected=()):
        self.coordinator = Coordinator(NodeTerms(), min_ranks or sum(counts), 3, min_ranks or 0)
        self.orders = []
        for count in counts:
            self.join(count)
        for member in connected:
            self.connect(member)

    def apply(self, source, event):
        given = [
            (n, o) for n, orders in self.coordinator.apply(source, event).items() for o in orders
        ]
        assert all(wire.decode(wire.encode(order), Order) == order for _, order in given)
        self.orders += given
        for _, order in given:
            match order:
                case Deliver(members, messages.Halt(view)):
                    for member in members:
                        self.tell(member, messages.Report(view, ()))

    def join(self, count):
        self.apply(self.coordinator.next_node, joining(count))

    def connect(self, member):
        self.apply(self.coordinator.job.nodes[member.rank], events.Calling(7, member, Terms()))

    def tell(self, member, message):
        self.apply(self.coordinator.job.nodes[member.rank], events.Heard(member, message))

    def exit(self, member, code=0):
        self.apply(self.coordinator.job.nodes[member.rank], events.Exited(member, code))

    def all(self, kind):
        return [(node, order) for node, order in self.orders if isinstance(order, kind)]

    def said(self, node):
        return "\n".join(order.text for to, order in self.all(Say) if to == node)

    @property
    def codes(self):
        return {node: end.code for node, end in self.all(End)}


def test_nothing_is_spawned_below_min_ranks_and_a_node_lost_by_then_takes_no_numbers():
    play = Play(1, 1, min_ranks=3)
    play.apply(1, events.Lost())
    assert play.all(Spawn) == []
    assert play.said(0).endswith("the job has 1 of 3 ranks (--min-ranks)")
    play.join(2)
    assert play.all(Spawn) == [(0, Spawn(A)), (2, Spawn(B)), (2, Spawn(C))]
    assert [list(dict(order.addresses)) for _, order in play.all(Directory)] == [[0, 2]] * 2


def test_the_wait_for_ranks_has_a_limit_that_a_running_job_ignores():
    waiting, running = Play(1, 1, min_ranks=3), Play(1, 1)
    for play in (waiting, running):
        play.apply(0, events.GaveUp(600))
    assert (waiting.codes, running.codes) == ({0: 1, 1: 1}, {})
    assert "only 2 of 3 ranks came in 600 s" in waiting.all(End)[0][1].last_words[0]


def test_a_running_job_gives_up_only_while_it_waits_for_ranks():
    play = Play(1, 1, min_ranks=2, connected=(A, B))
    play.apply(1, events.Lost())
    play.apply(0, events.GaveUp(9))
    assert not play.codes
    play.tell(A, messages.Admit(2, "door"))
    assert play.coordinator.is_gathering
    play.apply(0, events.GaveUp(9))
    [(_, end)] = play.all(End)
    assert end.code == 1
    assert "fewer than 2 ranks, and none came in 9 s" in end.last_words[-1]


@pytest.mark.parametrize(
    ("error", "words"),
    [("OSError", ["  the user's trace", "raise --restarts"]), (None, ["drains or leaves"])],
)
def test_a_job_that_stays_below_min_ranks_names_the_cause(error, words):
    play = Play(2, min_ranks=2, connected=(A, B))
    play.tell(A, messages.Stateful())
    for life in range(4 if error else 1):
        member = Member(1, life)
        play.connect(member)
        play.tell(member, messages.Leave(1, (), 1, error, "the user's trace"))
        play.exit(member, int(bool(error)))
    play.tell(A, messages.Admit(2, "door"))
    play.apply(0, events.GaveUp(0))
    [(_, end)] = play.all(End)
    assert all(each in "\n".join(end.last_words) for each in words)


def test_a_long_job_forgets_old_failures_but_names_the_fatal_one():
    play = Play(2, connected=(A, B))
    play.coordinator.job.restarts = 50
    play.tell(A, messages.Stateful())
    for life in range(51):
        play.exit(messages.Member(1, life), 7 if life == 50 else -9)
    assert len(play.coordinator.job.failures) == 11
    play.exit(A)
    [(_, end)] = play.all(End)
    assert (end.code, end.last_words[-2]) == (7, "  rank 1 exited with code 7")


def test_a_view_crosses_each_link_once_and_every_broker_retires_the_last():
    play = Play(1, 0, 3, connected=(A, B, C, D))
    play.exit(B, -9)
    install = Install(
        View(2, (A, C, D), (0, 2, 2)), (), ((1, "was killed by SIGKILL"),), timekeeper=0
    )
    assert play.all(Deliver)[-2:] == [(0, Deliver((A,), install)), (2, Deliver((C, D), install))]
    assert sorted(node for node, _ in play.all(Retire)) == [0, 1, 2]


def test_a_job_can_be_spread_over_nodes_without_a_coordinator():
    job = Job(3, 0, nodes=[0, 1, 1])
    job.start()
    assert job.connect(A, Terms())[1].message.view == View(1, (A, B, C), (0, 1, 1))


def test_a_second_call_as_the_same_rank_is_rejected_at_its_node():
    [(node, order)] = Play(1, 1, connected=(B, B)).all(Reject)
    assert (node, order.call, "already connected" in order.reason) == (1, 7, True)


def test_a_lost_nodes_ranks_are_not_replaced_and_it_is_heard_no_more():
    play = Play(1, 2, connected=(A, B, C))
    play.tell(A, messages.Stateful())
    play.apply(1, events.Lost())
    assert play.all(Deliver)[-1][1].message.view == View(2, (A,), ())
    assert "rank 2 was lost with node 1" in play.said(0)
    play.exit(B, 3)
    play.exit(A)
    assert (len(play.all(Spawn)), play.codes) == (3, {0: 0})


def test_a_node_that_is_interrupted_leaves_and_its_ranks_errors_do_not_fail_the_job():
    play = Play(1, 1, connected=(A, B))
    play.tell(A, messages.Stateful())
    play.apply(1, events.Interrupted(2))
    play.tell(B, messages.Leave(1, (), 1, "KeyboardInterrupt"))
    play.exit(B, -2)
    assert play.codes == {1: 130}
    play.exit(A)
    assert (len(play.all(Spawn)), play.all(Signal), play.codes) == (2, [], {0: 0, 1: 130})


def test_a_signal_to_the_last_node_with_ranks_stops_the_job_and_a_second_one_kills():
    play = Play(0, 2)
    for number in (15, 2):
        play.apply(1, events.Interrupted(number))
    assert [order.number for node, order in play.all(Signal) if node] == [15, signal.SIGKILL]
    assert "ending" in play.coordinator.objection(joining(1))
    for member in (A, B):
        play.exit(member, -9)
    assert play.codes == {0: 143, 1: 143}


def test_one_signal_to_each_node_kills_no_rank_that_drains():
    play = Play(1, 1, 0, connected=(A, B))
    play.apply(0, events.Interrupted(15))
    play.apply(1, events.Interrupted(15))
    play.exit(B)
    play.apply(2, events.Interrupted(15))
    assert {order.number for _, order in play.all(Signal)} == {15}


def test_a_late_nodes_rank_is_admitted_even_if_it_knocks_before_any_founder_connects():
    play = Play(1)
    play.join(1)
    play.connect(B)
    play.tell(B, messages.Knock("door"))
    play.connect(A)
    assert play.orders[-1] == (0, Deliver((A,), messages.Waiting(("door",), True)))
    play.tell(A, messages.Admit(1, "door"))
    assert (1, Deliver((B,), Install(View(2, (A, B), (0, 1)), (), (), timekeeper=0))) in play.orders


def test_a_waiting_newcomer_is_no_founder_of_the_next_connect():
    play = Play(2, connected=(A, B))
    play.join(1)
    play.tell(A, messages.Leave(1, (), 1, None))
    play.connect(A)
    assert play.all(Deliver)[-1][1].message.view == View(1, (A, B))
    play.tell(B, messages.Leave(2, (), 1, None))
    assert play.all(Kill) == [(1, Kill(C))]


@pytest.mark.parametrize(
    ("event", "text"),
    [
        (joining(1, tls=True), "the joining node has --tls and the job does not"),
        (joining(1, node_timeout=3), "--node-timeout is 3 on the joining node but not given"),
        (joining(MAX_RANKS), f"at most {MAX_NODES} nodes and {MAX_RANKS} ranks"),
    ],
)
def test_a_node_that_does_not_fit_is_told_why(event, text):
    assert text in Play(1).coordinator.objection(event)


def test_no_ranks_are_taken_once_all_members_have_left():
    play = Play(1, connected=[A])
    play.tell(A, messages.Leave(1, (), 1, None))
    assert "none could admit more" in play.coordinator.objection(joining(1))
    assert play.coordinator.objection(joining(0)) is None


@pytest.mark.parametrize(("connected", "count"), [((), 1), ((B,), 0)])
def test_restart_all_is_suggested_once_and_only_if_no_rank_has_connected(connected, count):
    play = Play(1, 1, connected=connected)
    play.exit(A, 1)
    for _ in range(2):
        play.apply(0, events.Lingering())
    assert [play.said(node).count("add --restart-all") for node in range(2)] == [count] * 2


def test_the_largest_view_fits_in_a_message():
    members = tuple(Member(rank, 1000) for rank in range(MAX_RANKS))
    causes = tuple((rank, f"was lost with node {MAX_NODES}") for rank in range(MAX_RANKS))
    install = Install(View(10**6, members, (10**6,) * MAX_RANKS), (), causes, timekeeper=0)
    assert len(wire.encode(Deliver(members[:1024], install))) < wire.MAX_MESSAGE_BYTES


@pytest.mark.parametrize(("fragile", "codes"), [(False, {0: 0}), (True, {0: 1, 1: 1})])
def test_a_node_leaves_with_its_last_adopted_rank_and_cannot_return(fragile, codes):
    def adopting(first_rank):
        return events.Joining(1, Address("host", 1), NodeTerms(), first_rank, fragile)

    play = Play(min_ranks=1)
    play.coordinator = Coordinator(NodeTerms(), 2, 0)
    for node in range(2):
        play.apply(node, adopting(node))
    assert "cannot start again" in play.coordinator.objection(adopting(0))
    play.exit(A, -signal.SIGKILL)
    assert play.codes == codes
