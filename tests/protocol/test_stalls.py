"""Whom a node blames, given what ranks say about their waits."""

import pytest

from actorcomm.protocol.actions import Kill, Say
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import JOB, POST, Arrived, Group, Member, Stalled, Terms
from actorcomm.protocol.stalls import NO_EXCHANGE

PAIR = Group((1, 2), 0)
TIMEOUT_S = 60


class Ranks:
    """Four of them. As over links, a waiter names all others unless told otherwise."""

    def __init__(self):
        self.job = Job(4, restarts=0)
        for spawn in self.job.start():
            self.job.connect(spawn.member, Terms())

    def arrive(self, *ranks, group=JOB, exchange=3, view=1):
        for rank in ranks:
            assert self.job.receive(Member(rank, 0), Arrived(view, group, exchange)) == []

    def stall(self, rank, seconds, absent=None, group=JOB):
        """Returns what is said, and the ranks that are killed."""
        absent = absent or tuple({0, 1, 2, 3} - {rank})
        stall = Stalled(1, group, 3, "call", absent, seconds, seconds >= TIMEOUT_S)
        actions = self.job.receive(Member(rank, 0), stall)
        return [action.text if type(action) is Say else killed(action) for action in actions]


def killed(action):
    assert type(action) is Kill
    return action.member.rank


@pytest.fixture
def ranks():
    return Ranks()


@pytest.mark.parametrize("elsewhere", [{"view": 0}, {"exchange": NO_EXCHANGE}, None])
def test_only_a_rank_that_has_not_arrived_is_blamed(ranks, elsewhere):
    ranks.arrive(0, 1, 3)
    if elsewhere:
        ranks.arrive(2, **elsewhere)
    assert ranks.stall(0, 5) + ranks.stall(1, 5) == ["call has waited 5 s for rank 2"]
    assert ranks.stall(0, 60) + ranks.stall(1, 60) == [2]


def test_a_report_that_crosses_the_halt_does_not_blame_those_who_are_left(ranks):
    ranks.arrive(0, 1, 3)
    assert ranks.stall(0, 60) == [2]
    ranks.job.exited(Member(2, 0), -9)
    assert ranks.stall(1, 60) == []


def test_a_rank_that_waits_in_turn_is_named_but_not_removed(ranks):
    ranks.arrive(0, 3)
    ranks.arrive(1, group=PAIR)
    assert ranks.stall(0, 5) == ["call has waited 5 s for ranks 1, 2"]
    assert ranks.stall(0, 60) + ranks.stall(1, 60, (2,), PAIR) + ranks.stall(0, 61) == [2]


def test_that_excuse_ends_with_its_wait_or_when_it_has_worn_thin(ranks):
    ranks.arrive(0, 3)
    ranks.arrive(1, 2, group=PAIR)
    assert ranks.stall(0, 60) == []
    ranks.arrive(1, group=PAIR, exchange=NO_EXCHANGE)
    assert [ranks.stall(0, seconds) for seconds in (61, 149, 150)] == [[1], [], [2]]


@pytest.mark.parametrize("named", [(1,), (1, 2)])
def test_when_excuses_wear_thin_only_the_end_of_the_chain_is_removed(ranks, named):
    ranks.arrive(0, 3)
    ranks.arrive(1, group=PAIR)
    ranks.arrive(2, exchange=0)  # That wait is long over, but it holds the GIL and cannot say so.
    assert ranks.stall(1, 60, (2,), PAIR) + ranks.stall(0, 60, named) == []
    assert ranks.stall(0, 150, named) + ranks.stall(3, 150, named) == [2]


def test_a_circle_of_waits_is_broken_once_by_one_who_is_in_it(ranks):
    ranks.arrive(0, 3)
    ranks.arrive(1, 2, group=POST)
    assert ranks.stall(1, 60, (2,), POST) + ranks.stall(0, 60) == []
    assert ranks.stall(2, 60, (1,), POST) == [1]
    assert (
        ranks.stall(1, 61, (2,), POST) + ranks.stall(0, 61) + ranks.stall(2, 61, (1,), POST) == []
    )


def test_a_pending_recv_does_not_shift_the_blame_for_missing_a_collective(ranks):
    ranks.arrive(0, 1, 3)
    ranks.arrive(2, group=POST)
    assert ranks.stall(0, 60) + ranks.stall(2, 60, (0,), POST) == []
    assert ranks.stall(0, 61) == [2]


def test_a_stall_from_before_the_last_move_is_no_sign_of_life(ranks):
    ranks.arrive(0, 1, 2, 3)
    ranks.stall(1, 5)
    ranks.arrive(0, 2, 3)
    for rank in (0, 2, 3):
        ranks.stall(rank, 5)
    assert ranks.stall(3, 70) == [1]


def test_an_exchange_is_timed_from_the_last_move_of_any_member(ranks):
    ranks.arrive(0, 1, 2, 3)
    for seconds in (5, 20, 60, 61, 200):
        ranks.arrive(1, 2)
        assert ranks.stall(0, seconds) + ranks.stall(3, seconds) == []
    assert ranks.stall(2, 5) == ["call has waited 5 s for rank 1"]
    assert [ranks.stall(0, seconds) for seconds in (259, 260)] == [[], [1]]


def test_an_exchange_in_which_all_wait_alike_costs_one_rank(ranks):
    ranks.arrive(0, 1, 2, 3)
    for rank in range(4):
        ranks.stall(rank, 5)
    assert [ranks.stall(rank, seconds) for seconds in (60, 150) for rank in range(4)] == [
        [3],
        *[[]] * 7,
    ]
