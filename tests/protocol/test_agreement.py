"""The vote on the next epoch. `tests/simulator` drives it through whole jobs."""

import itertools

import pytest

from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.election import Election
from actorcomm.protocol.epochs import (
    Ack,
    Append,
    Application,
    Ballot,
    Envelope,
    Epoch,
    Handover,
    Prepare,
    Promise,
    Seat,
)
from actorcomm.protocol.events import Interrupted, Joining
from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.paxos import Candidacy
from actorcomm.protocol.replica import Post, Replica
from actorcomm.protocol.watch import Watch


def epoch_of(size):
    return Epoch(0, tuple(Seat(node, "", ("host", 1)) for node in range(size)), size)


def has_proposed_after(seconds, election, watch, answering=()):
    def draft(present):
        return Epoch(1, tuple(epoch_of(5).seats[node] for node in sorted(present)), 5)

    watch.tick(seconds, [1, 2])
    election.tick(seconds, True)
    for node in answering:
        watch.hear(node)
        election.hear(node, Promise(election.candidacy.ballot, Ballot(), None))
    election.stand(True, draft)
    return election.candidacy.proposal is not None


def test_a_candidate_proposes_what_was_accepted_last():
    candidacy, epochs = Candidacy(Ballot(9, 0)), [Epoch(1, (), n) for n in (1, 2)]
    candidacy.hear(0, Promise(Ballot(9, 0), Ballot(), None))
    assert candidacy.inherited() is None
    candidacy.hear(1, Promise(Ballot(9, 0), Ballot(5, 2), epochs[0]))
    candidacy.hear(2, Promise(Ballot(9, 0), Ballot(5, 1), epochs[1]))
    assert candidacy.inherited() == epochs[0]


@pytest.mark.parametrize("size", range(1, 7))
def test_any_two_quorums_share_a_node(size):
    epoch = epoch_of(size)
    sides = (side for n in range(size + 1) for side in itertools.combinations(range(size), n))
    quorums = [set(side) for side in sides if epoch.is_quorum(side)]
    assert min(map(len, quorums)) == (size + 1) // 2
    assert all(a & b for a, b in itertools.product(quorums, repeat=2))


@pytest.mark.parametrize(("away_s", "patience_s"), [(0.01, 0.15), (0.3, 0.3), (1.9, 0.5)])
def test_a_node_that_was_cut_off_does_not_evict_whoever_answers_last(away_s, patience_s):
    watch = Watch(timeout=1.0)
    watch.tick(1.0, [1, 2])
    election = Election(epoch_of(3), 0, watch)
    assert not has_proposed_after(away_s, election, watch)
    assert not has_proposed_after(0, election, watch, answering=[1])
    assert not has_proposed_after(patience_s - 0.02, election, watch, answering=[1])
    assert has_proposed_after(0.03, election, watch, answering=[1])


def test_a_candidate_that_is_cut_off_evicts_nobody_on_old_promises():
    watch = Watch(timeout=1.0)
    election = Election(epoch_of(3), 0, watch)
    assert not has_proposed_after(0, election, watch)
    assert not has_proposed_after(0, election, watch, answering=[1])
    assert not has_proposed_after(1.1, election, watch)
    assert not has_proposed_after(0.1, election, watch, answering=[1])
    assert has_proposed_after(0.01, election, watch, answering=[1, 2])
    assert election.candidacy.proposal.nodes == (0, 1, 2)


def test_a_node_that_finds_a_quorum_at_the_last_moment_is_not_told_that_it_has_none():
    watch = Watch(timeout=1.0)
    election = Election(epoch_of(3), 0, watch)
    election.tick(2.1, True)
    assert election.is_overdue
    watch.hear(1)
    assert not election.is_overdue
    election.tick(2.0, True)
    assert election.is_overdue


def test_once_a_closed_port_has_opened_again_the_others_get_a_moment_to_open_too():
    watch = Watch(timeout=1.0, gone=[1, 2])
    election = Election(epoch_of(3), 0, watch)
    assert not has_proposed_after(0, election, watch)
    watch.find_alive(1)
    assert not has_proposed_after(0, election, watch, answering=[1])
    assert has_proposed_after(0.2, election, watch, answering=[1])


def test_a_candidate_outbids_nobody_at_a_node_that_it_cannot_hear():
    watch, voter = Watch(timeout=1.0), Election(epoch_of(5), 1, Watch(timeout=1.0))
    deaf = Election(epoch_of(5), 4, watch)
    assert not has_proposed_after(1.0, deaf, watch)
    voter.answer(Prepare(Ballot(1, 0)))
    assert voter.answer(deaf.word_for(1, deaf.candidacy)).promised == Ballot(1, 0)
    watch.hear(1)
    assert voter.answer(deaf.word_for(1, deaf.candidacy)).promised == Ballot(1, 4)


def test_a_closed_port_may_be_ahead_of_the_decision_that_its_node_has_left():
    election = Election(epoch_of(2), 1, Watch(timeout=1.0, gone=[0]))
    election.tick(0.05, True)
    assert not election.is_hopeless
    election.tick(0.15, True)
    assert election.is_hopeless


def test_a_backed_candidate_is_not_outbid_by_a_rival_that_cannot_hear_it():
    election = Election(epoch_of(5), 3, Watch(timeout=1.0))
    election.answer(Prepare(Ballot(1, 0), is_backed=True))
    assert election.answer(Prepare(Ballot(2, 1))).promised == Ballot(1, 0)
    election.tick(0.5, False)
    assert election.answer(Prepare(Ballot(2, 1))).promised == Ballot(2, 1)


def test_the_last_node_to_leave_may_leave_an_empty_epoch():
    terms = NodeTerms()
    joining = Joining(1, Address("host", 1), terms)
    first = Replica.found("first", joining.address, joining, Coordinator(terms, 3, 0))
    first.admit(Application("", "second", joining.address, joining, was_called_back=True))
    first.take_effects()
    first.submit(Interrupted(15))
    first.take_effects()
    second = first.epoch.seats[1]
    first.hear(Envelope(first.epoch.number, second, "first", Ack(3, 2)))
    first.take_effects()
    first.refused("second")
    assert first.take_effects()[-1].code == 143
    assert (first.epoch.seats, first.leads) == ((), False)


def test_a_leader_that_is_heard_between_refusals_costs_no_quorum():
    """A firewall refuses calls to it, and lets its own through."""
    terms, address = NodeTerms(node_timeout=1.0), Address("host", 1)
    leader = Replica.found("0", address, Joining(1, address, terms), Coordinator(terms, 2, 0))
    leader.take_effects()
    leader.admit(Application("job", "1", address, Joining(1, address, terms), True))
    words = [each.envelope.word for each in leader.take_effects() if isinstance(each, Post)]
    follower = Replica.join("1", next(each for each in words if isinstance(each, Handover)))
    for _ in range(50):
        follower.refused("0")
        follower.tick(0.1)
        follower.take_effects()
        assert follower.fate == "member"
        follower.hear(Envelope(1, leader.seat, "1", Append(2, (), 2, True)))
        follower.take_effects()
