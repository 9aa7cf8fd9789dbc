import pytest

from actorcomm.protocol.handover import Status, choose_donors


def founder(shard=None, passes_state=True, used=()):
    return Status(shard, passes_state, False, False, False, used)


def holder(shard=None, passes_state=True):
    return Status(shard, passes_state, True, False, False, ("door",))


def newcomer(shard=None):
    return Status(shard, True, False, True, False, ())


CASES = {
    "the first sync takes the first member's": ([founder()] * 3, [0, 0, 0]),
    "each shard has its own first": ([founder(s) for s in (0, "a", 0, "a")], [0, 1, 0, 1]),
    "shard 0 is not the absence of one": ([founder(None), founder(0), founder((0,))], [0, 1, 2]),
    "one with state goes before one without": ([founder(None, False), founder()], [1, 1]),
    "another door's use does not count": ([founder(used=("other",))] * 2, [0, 0]),
    "a newcomer never gives the first state": ([newcomer(), founder()], [1, 1]),
    "holders keep their own": ([holder()] * 3, [0, 1, 2]),
    "a newcomer in first place takes": ([newcomer(), holder(), holder()], [1, 1, 2]),
    "only from its shard": ([holder(0), newcomer(1), holder(1)], [0, 2, 2]),
    "and from one who passes state": ([holder(None, False), newcomer(), holder()], [0, 2, 2]),
    "one who passes none cannot stand in": ([holder(None, False), newcomer()], [0, None]),
    "a shard without a holder is lost": ([holder(0), newcomer(1)], [0, None]),
    "newcomers alone have nothing": ([newcomer()] * 2, [None, None]),
    "a used door never starts afresh": ([founder(used=("door",)), founder()], [None, None]),
}


@pytest.mark.parametrize(("statuses", "donors"), CASES.values(), ids=CASES)
def test_who_gives_state_to_whom(statuses, donors):
    assert choose_donors("door", statuses) == donors
