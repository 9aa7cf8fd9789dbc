import pytest

from actorcomm.protocol.actions import Retire, Send
from actorcomm.protocol.membership import Membership, settle, settle_groups
from actorcomm.protocol.messages import (
    JOB,
    Farewell,
    Group,
    Halt,
    Install,
    Member,
    Progress,
    View,
    Waiting,
    Welcome,
)

A, B, C, D = (Member(rank, 0) for rank in range(4))
NEW_A = Member(0, 1)


def formed(*members, absent=()):
    membership = Membership(0, [*members, *absent])
    for member in members:
        membership.join(member)
    return membership


def to(members, message):
    return [Send(member, message) for member in members]


def all_report(membership):
    """The actions that follow the last report."""
    view = membership.view.number
    return [membership.report(m, view, ()) for m in membership.unreported][-1]


@pytest.fixture
def bereaved():
    """View 2 has B and C, and A's replacement has connected."""
    membership = formed(A, B, C)
    membership.remove(A, "died")
    all_report(membership)
    assert membership.join(NEW_A) == [Send(NEW_A, Welcome(0, (NEW_A, B, C), late=True))]
    return membership


@pytest.mark.parametrize(
    ("survivors", "leavers", "settled"),
    [
        ([(4, 4), (4, 4)], [], 4),
        ([(5, 5), (4, 5)], [], 5),
        ([(4, 5), (4, 5)], [], 5),
        ([(4, 5), (4, 4)], [], 4),
        ([(4, 5), (4, 5)], [(4, 4)], 5),
        ([(4, 4)], [(4, 5)], 4),
        ([(4, 4)], [(5, 5)], 5),
        ([], [], 0),
    ],
)
def test_what_one_committed_or_all_hold_is_rolled_forward(survivors, leavers, settled):
    assert settle((Progress(*p) for p in survivors), (Progress(*p) for p in leavers)) == settled


def test_a_death_halts_the_survivors_and_the_last_report_installs_the_next_view():
    membership = formed(C, B, A)
    assert membership.remove(A, "died") == to([B, C], Halt(1))
    assert membership.remove(A, "died again") == []
    assert membership.report(B, 1, [Progress(3, 4)]) == []
    assert membership.unreported == [C]
    install = Install(View(2, (B, C)), ((JOB, 4),), ((0, "died"),), timekeeper=1)
    assert membership.report(C, 1, [Progress(4, 4)]) == [*to([B, C], install), Retire(0, 1)]
    assert membership.remove(A, "old news") == []


@pytest.mark.parametrize("reported", [False, True])
def test_a_second_death_joins_the_running_change_and_its_report_is_void(reported):
    membership = formed(A, B, C)
    membership.remove(C, "first")
    if reported:
        membership.report(A, 1, [Progress(3, 3)])
        actions = membership.remove(A, "second") + membership.report(B, 1, [Progress(3, 4)])
    else:
        actions = membership.report(B, 1, [Progress(3, 4)]) + membership.remove(A, "second")
    install = Install(View(2, (B,)), ((JOB, 4),), ((2, "first"), (0, "second")), timekeeper=1)
    assert actions == [Send(B, install), Retire(0, 1)]


def test_reports_of_an_old_view_or_outside_a_change_are_ignored(bereaved):
    assert bereaved.report(B, 2, [Progress(9, 9)]) == []
    bereaved.remove(C, "died")
    assert bereaved.report(B, 1, [Progress(9, 9)]) == []
    assert bereaved.unreported == [B]


@pytest.mark.parametrize(("view", "settled"), [(2, 7), (1, 6)])
def test_a_leaver_is_a_witness_for_its_own_view_and_goes_once_all_have_halted(
    bereaved, view, settled
):
    assert bereaved.leave(B, "left", view, [Progress(7, 7)]) == to([B, C], Halt(2))
    install = Install(View(3, (C,)), ((JOB, settled),), ((0, "died"), (1, "left")), timekeeper=2)
    assert bereaved.report(C, 2, [Progress(6, 6)]) == [
        Send(C, install),
        Send(B, Farewell()),
        Retire(0, 2),
    ]


def test_members_that_all_leave_need_no_report():
    membership = formed(A, B)
    membership.leave(A, "left", 1, ())
    assert membership.leave(B, "left", 1, ()) == [*to([A, B], Farewell()), Retire(0, 1)]


def test_no_change_waits_for_a_founder_that_has_not_connected():
    membership = formed(A, B, absent=[C, D])
    assert membership.remove(A, "died") == [Send(B, Halt(1))]
    all_report(membership)
    assert membership.join(C) == [
        Send(C, Welcome(0, (A, B, C, D), late=False)),
        Send(C, Install(View(2, (B, C, D)), (), ((0, "died"),))),
    ]
    assert membership.remove(D, "never came") == to([B, C], Halt(2))


def test_a_founder_that_connects_during_a_change_must_report_too():
    membership = formed(A, B, absent=[C])
    membership.remove(A, "died")
    assert membership.join(C)[-1] == Send(C, Halt(1))
    assert membership.report(B, 1, ()) == []
    assert membership.unreported == [C]


def test_a_newcomer_is_admitted_only_at_its_door(bereaved):
    assert bereaved.knock(NEW_A, "front") == to([B, C], Waiting(("front",)))
    assert bereaved.admit(1, "front") == []
    bereaved.admit(2, "back")
    all_report(bereaved)
    assert bereaved.view == View(3, (B, C))
    assert bereaved.admit(3, "front") + bereaved.admit(3, "front") == to([B, C], Halt(3))
    everyone = (NEW_A, B, C)
    assert all_report(bereaved) == [
        *to(everyone, Waiting(())),
        *to(everyone, Install(View(4, everyone), (), ((0, "died"),), timekeeper=1)),
        Retire(0, 3),
    ]
    assert bereaved.remove(A, "old news") + bereaved.knock(NEW_A, "front") == []


def test_a_death_admits_nobody(bereaved):
    bereaved.knock(NEW_A, "front")
    bereaved.remove(B, "died")
    all_report(bereaved)
    assert bereaved.view == View(3, (C,))


def test_members_get_their_view_even_if_the_newcomer_has_died(bereaved):
    bereaved.knock(NEW_A, "front")
    assert bereaved.remove(NEW_A, "died") == to([B, C], Waiting(()))
    bereaved.admit(2, "front")
    all_report(bereaved)
    assert bereaved.view == View(3, (B, C))


def test_a_newcomer_is_not_admitted_to_an_empty_job(bereaved):
    bereaved.knock(NEW_A, "front")
    bereaved.admit(2, "front")
    bereaved.remove(B, "died")
    bereaved.remove(C, "died")
    assert bereaved.view == View(3, ())


def test_a_waiting_newcomer_leaves_without_a_change(bereaved):
    assert bereaved.leave(NEW_A, "left", 0, ()) == [Send(NEW_A, Farewell())]
    assert not bereaved.is_changing


AB, BC, BC_TWIN = Group((0, 1), 0), Group((2, 1), 0), Group((2, 1), 1)


@pytest.mark.parametrize(
    ("survivors", "leavers", "settled"),
    [
        ({A: [(2, 3, AB)], B: [(2, 3, AB)], C: []}, [], {AB: 3}),
        ({A: [(2, 3, JOB)], B: [(2, 3, JOB)], C: []}, [], {JOB: 2}),
        ({A: [(0, 1, AB)], B: []}, [], {}),
        ({A: [(2, 3, AB)], C: []}, [], {AB: 3}),
        (
            {B: [(1, 1, BC), (4, 5, BC_TWIN)], C: [(0, 1, BC), (4, 4, BC_TWIN)]},
            [],
            {BC: 1, BC_TWIN: 4},
        ),
        ({A: [(2, 2, AB)], C: []}, [[(3, 3, AB), (1, 1, BC)]], {AB: 3, BC: 1}),
    ],
)
def test_each_group_is_settled_among_its_own_living_members(survivors, leavers, settled):
    reports = {member: [Progress(*p) for p in own] for member, own in survivors.items()}
    assert settle_groups(reports, [[Progress(*p) for p in own] for own in leavers]) == settled


def test_a_member_hears_only_of_its_own_groups():
    membership = formed(A, B, C, D)
    membership.remove(D, "died")
    membership.report(A, 1, [Progress(1, 1, AB)])
    membership.report(B, 1, [Progress(1, 1, AB), Progress(2, 2, BC)])
    *sends, _ = membership.report(C, 1, [Progress(2, 2, BC)])
    assert [dict(send.message.settled) for send in sends] == [{AB: 1}, {AB: 1, BC: 2}, {BC: 2}]


def test_a_break_is_one_change_that_all_hear_of_and_the_next_is_no_break(bereaved):
    assert bereaved.break_off(1) == []
    assert bereaved.break_off(2) + bereaved.break_off(2) == to([B, C], Halt(2))
    install = Install(View(3, (B, C)), (), ((0, "died"),), breaks=True, timekeeper=1)
    assert all_report(bereaved) == [*to([B, C], install), Retire(0, 2)]
    bereaved.remove(C, "died")
    assert not all_report(bereaved)[0].message.breaks


def test_a_break_joins_a_running_change_and_reaches_a_founder_that_connects_later():
    membership = formed(A, B, absent=[C])
    membership.remove(A, "died")
    assert membership.break_off(1) == []
    assert all_report(membership)[0].message.breaks
    assert membership.join(C)[1].message.breaks
