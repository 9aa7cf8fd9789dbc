import pytest

from actorcomm.protocol import messages
from actorcomm.protocol.actions import Kill, Say, Send, Spawn
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import JOB, Member, Terms

A, B, C = (Member(rank, 0) for rank in range(3))
NEW_C, NEWER_C = Member(2, 1), Member(2, 2)
KILLED = -9


class Play:
    """A job of three whose ranks answer a halt at once. `actions` is all that the node was told."""

    def __init__(self, stateful=False, restarts=3, connected=(A, B, C)):
        self.job, self.actions, self.views = Job(3, restarts), [], {}
        assert self.job.start() == [Spawn(A), Spawn(B), Spawn(C)]
        for member in connected:
            self.connect(member)
        if stateful:
            self.tell(A, messages.Stateful())

    def act(self, actions):
        self.actions += actions
        for action in actions:
            match action:
                case Send(member, messages.Install(view)):
                    self.views[member] = view
        for action in actions:
            match action:
                case Send(member, messages.Halt(view)):
                    self.tell(member, messages.Report(view, ()))

    def connect(self, member):
        assert self.job.objection(member, Terms("raise")) is None
        self.act(self.job.connect(member, Terms("raise")))

    def tell(self, member, message):
        self.act(self.job.receive(member, message))

    def admit(self, member):
        self.connect(member)
        self.tell(member, messages.Knock("door"))
        self.tell(A, messages.Admit(self.views[A].number, "door"))

    def leave(self, member, error=None, used=None):
        view = self.views[member].number if member in self.views else 0
        self.tell(member, messages.Leave(view, (), used or view, error))

    def exit(self, member, code):
        self.act(self.job.exited(member, code))

    def crash(self, member):
        self.leave(member, "ValueError: boom")
        self.exit(member, 1)

    def finish(self, *members, used=None):
        """End these ranks well, after a last operation in view `used`, or in the current one."""
        used = used or self.views[members[0]].number
        for member in members:
            self.leave(member, used=used)
            self.exit(member, 0)

    def all(self, kind):
        return [a.text if kind is Say else a.member for a in self.actions if isinstance(a, kind)]

    @property
    def exit_code(self):
        assert self.job.ended
        return self.job.exit_code


def stall(seconds, absent=(2,), view=1, exchange=0, overdue=False):
    return messages.Stalled(view, JOB, exchange, "barrier", absent, seconds, overdue)


def test_a_job_without_failures_exits_0_in_silence():
    play = Play(stateful=True)
    play.finish(A, B, C)
    assert (play.exit_code, play.all(Say), play.all(Spawn)) == (0, [], [])


@pytest.mark.parametrize(
    ("code", "said"), [(KILLED, "was killed by SIGKILL"), (7, "exited with code 7")]
)
def test_a_job_that_goes_on_without_a_dead_rank_exits_0(code, said):
    play = Play()
    play.exit(C, code)
    play.finish(A, B)
    assert (play.exit_code, play.all(Say), play.all(Spawn)) == (0, [f"rank 2 {said}"], [])


def test_the_death_of_a_final_member_fails_the_job():
    play = Play()
    play.exit(C, KILLED)
    play.finish(A, B, used=1)
    assert play.exit_code == 137


@pytest.mark.parametrize("options", [{}, {"stateful": True, "restarts": 0}])
def test_an_exception_that_is_not_replaced_fails_the_job(options):
    play = Play(**options)
    play.crash(C)
    play.finish(A, B)
    assert (play.exit_code, play.all(Spawn)) == (1, [])
    assert play.all(Say)[0] == "rank 2 failed with ValueError: boom"


@pytest.mark.parametrize(("code", "expected"), [(2, 2), (KILLED, 0), (0, 0)])
def test_a_rank_that_ends_before_it_connects_fails_the_job_only_by_its_own_error(code, expected):
    play = Play(connected=(A, B))
    play.exit(C, code)
    play.finish(A, B)
    assert play.exit_code == expected


def test_a_failure_after_leaving_fails_the_job_and_is_not_replaced():
    play = Play(stateful=True)
    play.leave(C)
    play.exit(C, 4)
    play.finish(A, B)
    assert (play.exit_code, play.all(Spawn)) == (4, [])


@pytest.mark.parametrize(
    ("drains", "code", "used", "expected"),
    [(True, KILLED, 2, 0), (True, KILLED, 1, 137), (True, 4, 2, 4), (False, KILLED, 2, 137)],
)
def test_a_drained_rank_may_be_killed_if_the_job_goes_on(drains, code, used, expected):
    play = Play(stateful=True)
    if drains:
        play.tell(C, messages.Draining())
    play.leave(C)
    play.exit(C, code)
    play.finish(A, B, used=used)
    assert (play.exit_code, play.all(Spawn)) == (expected, [])


def test_an_exception_that_the_rank_catches_is_no_failure():
    play = Play(stateful=True)
    play.leave(C, "ValueError: boom")
    play.exit(C, 0)
    play.finish(A, B)
    assert (play.exit_code, play.all(Spawn)) == (0, [])


def test_the_first_failure_gives_the_code_even_if_it_exits_last():
    play = Play()
    play.leave(C, "SystemExit: 5")
    play.crash(A)
    play.exit(B, KILLED)
    play.exit(C, 5)
    assert play.exit_code == 5


def test_a_replacement_takes_over_the_rank_and_makes_up_for_an_exception():
    play = Play(stateful=True)
    play.leave(C, "ValueError: boom")
    assert play.all(Spawn) == []  # Two processes must never share a rank.
    play.exit(C, 1)
    assert (play.all(Spawn), play.all(Say)[-1]) == ([NEW_C], "replacing rank 2 (restart 1 of 3)")
    play.admit(NEW_C)
    assert play.views[NEW_C] == play.views[A] == (3, (A, B, NEW_C), ())
    play.finish(A, B, NEW_C)
    assert (play.exit_code, play.all(Kill)) == (0, [])


def test_an_early_death_is_replaced_once_the_job_has_state():
    play = Play()
    play.exit(C, KILLED)
    assert play.all(Spawn) == []
    play.tell(A, messages.Stateful())
    play.tell(B, messages.Stateful())
    assert play.all(Spawn) == [NEW_C]


def test_a_replacement_waits_until_the_survivors_have_recovered():
    job = Play(stateful=True).job
    report = messages.Report(1, ())
    assert Spawn(NEW_C) not in job.exited(C, KILLED) + job.receive(A, report)
    assert Spawn(NEW_C) in job.receive(B, report)


def test_each_rank_has_a_budget_of_its_own():
    play = Play(stateful=True, restarts=2)
    for member in (C, NEW_C, NEWER_C, B):
        play.exit(member, KILLED)
    assert play.all(Spawn) == [NEW_C, NEWER_C, Member(1, 1)]
    assert play.all(Say).count("rank 2 is not replaced: --restarts is 2") == 1


def test_a_replacement_that_crashes_past_the_budget_fails_the_job():
    play = Play(stateful=True, restarts=1)
    play.exit(C, KILLED)
    play.exit(NEW_C, 3)
    play.finish(A, B)
    assert play.exit_code == 3


@pytest.mark.parametrize("connected", [False, True])
def test_a_replacement_that_still_waits_at_the_end_is_stopped_and_counts(connected):
    play = Play(stateful=True)
    play.crash(C)
    if connected:
        play.connect(NEW_C)
    play.finish(A, B)
    assert (play.all(Kill), play.job.ended) == ([NEW_C], False)
    play.exit(NEW_C, KILLED)
    assert (play.exit_code, play.all(Spawn)) == (0, [NEW_C])


def test_a_waiting_replacement_is_told_when_all_holders_have_died():
    play = Play(stateful=True, restarts=1)
    play.exit(C, KILLED)
    play.connect(NEW_C)
    play.actions += play.job.exited(A, -11) + play.job.exited(B, KILLED)
    assert Send(NEW_C, messages.NoHolder()) in play.actions
    play.crash(NEW_C)
    assert (play.exit_code, play.all(Spawn)) == (139, [NEW_C])


def test_a_job_that_is_being_stopped_replaces_nobody_and_fails():
    play = Play(stateful=True)
    play.job.stopping = True
    for member in (A, B, C):
        play.exit(member, -15)
    assert (play.exit_code, play.all(Spawn), play.all(Say)) == (143, [], [])


def test_who_may_not_connect_is_told_why():
    job = Play(connected=[A]).job
    assert "already connected" in job.objection(A, Terms("raise"))
    assert "'shrink' here but 'raise' on another rank" in job.objection(B, Terms("shrink"))
    assert "rank 1 has actorcomm without its C" in job.objection(B, Terms(is_native=False))
    assert "not its replacement" in job.objection(NEW_C, Terms("raise"))
    assert job.receive(B, messages.Stateful()) + job.receive(NEW_C, stall(5)) == []


def test_connecting_again_begins_a_new_session_with_its_own_settings():
    play = Play()
    play.leave(A, "ValueError: caught")
    assert play.job.objection(A, Terms("shrink")) is None
    for member in (B, C):
        play.leave(member)
    for member in (A, B, C):
        play.connect(member)
        assert Send(member, messages.Welcome(1, (A, B, C), late=False)) in play.actions
    play.finish(A, B, C)
    assert play.exit_code == 0


def test_a_condemned_rank_is_removed_only_once_it_has_exited():
    play = Play()
    assert play.job.condemn(C, "was silent") + play.job.condemn(C, "again") == [Kill(C)]
    assert play.views[A].number == 1
    play.exit(C, KILLED)
    assert (
        Send(A, messages.Install((2, (A, B), ()), (), ((2, "was silent"),), timekeeper=0))
        in play.actions
    )
    assert play.job.condemn(C, "old news") == []


def test_a_stall_is_told_once_however_many_ranks_report_it():
    play = Play()
    for notice in (stall(5, (1, 2)), stall(20), stall(5, exchange=1), stall(80, view=0)):
        play.tell(A, notice)
        play.tell(B, notice)
    assert play.all(Say) == [
        "barrier has waited 5 s for ranks 1, 2",
        "barrier has waited 20 s for rank 2",
        "barrier has waited 5 s for rank 2",
    ]
    assert play.all(Kill) == []


def test_an_overdue_stall_kills_the_absent_once_and_spares_their_replacement():
    play = Play(stateful=True)
    for member in (A, B):
        play.tell(member, stall(60, overdue=True))
    play.exit(C, KILLED)
    play.admit(NEW_C)
    play.tell(B, stall(60, overdue=True))
    assert play.all(Kill) == [C]
    assert play.all(Say)[0] == "rank 2 was removed for keeping barrier waiting 60 s (op_timeout)"


def test_a_change_that_stalls_blames_the_rank_that_has_not_reported():
    job = Play().job
    job.exited(C, KILLED)
    job.receive(A, messages.Report(1, ()))
    assert job.receive(A, stall(5, ())) == [
        Say("barrier has waited 5 s for rank 1", is_warning=True)
    ]


def test_an_overdue_wait_for_one_rank_does_not_blame_those_who_are_just_answering_a_halt():
    job = Play().job
    assert job.receive(A, stall(60, overdue=True)) == [Kill(C)]
    job.exited(C, KILLED)
    assert job.receive(B, stall(60, overdue=True)) == []
    job.receive(A, messages.Report(1, ()))
    assert job.receive(A, stall(60, overdue=True)) == []
    assert job.receive(A, stall(60, (), overdue=True)) == [Kill(B)]


def test_a_replacement_that_waits_is_told_of_but_blames_nobody():
    play = Play(stateful=True)
    play.exit(C, KILLED)
    play.connect(NEW_C)
    assert play.job.receive(NEW_C, stall(5, (), view=0)) == [
        Say("the replacement of rank 2 has waited 5 s for the others to call barrier")
    ]
    assert play.job.receive(NEW_C, stall(60, (), view=0, overdue=True)) == []


def test_a_replacement_that_is_killed_before_it_gets_in_was_no_final_member():
    play = Play(stateful=True, restarts=1)
    play.exit(C, KILLED)
    play.connect(NEW_C)
    play.exit(NEW_C, KILLED)
    play.finish(A, B)
    assert play.exit_code == 0


def test_connecting_again_is_going_on_without_a_dead_rank():
    play = Play()
    play.exit(C, KILLED)
    for member in (A, B):
        play.leave(member, used=1)
    for member in (A, B):
        play.connect(member)
    play.finish(A, B)
    assert play.exit_code == 0
