"""Plans: their order, their fusion, and their results."""

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.schedules.ordering import MAX_FUSED_BYTES, Item, order
from tests.jobs import die


def test_what_cannot_be_fused_goes_first_so_that_more_can():
    items = {
        "a": Item([], "small", 8),
        "b": Item(["large"], "small", 8),
        "c": Item(["a"], "small", 8),
        "large": Item([], None, 1 << 30),
        "other": Item([], "another kind", 8),
    }
    assert order(items) == [["large"], ["a", "b"], ["c"], ["other"]]
    assert order(dict(reversed(items.items()))) == order(items)


def test_a_fused_step_has_a_limit():
    items = {name: Item([], "one kind", MAX_FUSED_BYTES // 2) for name in "abc"}
    assert order(items) == [["a", "b"], ["c"]]


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        ({"a": ac.Call("all_reduce", "b")}, "'a' depends on 'b', which is not in the plan"),
        ({"a": ac.Call("all_reduce", 1, after="a")}, "wait for each other: 'a' -> 'a'"),
        ({"a": ac.Call("all_reduce", 1, after=3)}, "after must be a list"),
        ({"a": ac.Call("gossip", 1)}, "call 'a': collective must be one of all_reduce"),
        ({"a": ac.Call("broadcast", 1)}, "call 'a': root must be a whole number"),
        ({"a": ac.Call("reduce_scatter", 1)}, "call 'a': x needs an axis"),
        ({"a": ac.Call("all_reduce", 1j, op="max")}, "call 'a': complex128 values have no order"),
    ],
)
def test_a_bad_plan_is_refused(calls, complaint):
    with ac.connect() as comm:
        with pytest.raises(ac.InvalidArgument, match=complaint):
            comm.plan(calls)
        assert comm.plan({}).wait().run().wait() == {}


def planning(comm):
    me = comm.rank
    gradient, bias = np.arange(3_000_000.0) * (me + 1), np.full(3, me + 1.0)
    calls = {
        "whole": ac.Call("all_gather", "share"),
        "share": ac.Call("reduce_scatter", gradient, op="mean"),
        "bias": ac.Call("all_reduce", bias),
        "loss": ac.Call("all_reduce", float(me), after=["whole"]),
        "seed": ac.Call("broadcast", np.array(me), root=2, after="loss"),
    }
    plan = comm.plan(calls if me else dict(reversed(calls.items()))).wait()
    assert [sorted(step.names) for step in plan.steps] == [
        ["share"],
        ["whole"],
        ["bias", "loss"],
        ["seed"],
    ]
    assert [step.nbytes for step in plan.steps] == [24_000_000, 24_000_000, 32, 8]
    assert plan.seconds > plan.steps[0].seconds > plan.steps[2].seconds > 0
    for factor in (1, 2):
        bias *= factor
        results = plan.run().wait()
        assert (results["bias"].tolist(), results["loss"], results["seed"]) == (
            [6 * factor] * 3,
            3,
            2,
        )
        assert (results["whole"].ravel() == 2 * np.arange(3_000_000.0)).all()

    with pytest.raises(ac.Mismatch, match="after"):
        comm.plan(
            {"a": ac.Call("all_reduce", 1), "b": ac.Call("all_reduce", 1, after=["a"][:me])}
        ).wait()
    with pytest.raises(ac.InvalidArgument, match="shares of different lengths"):
        comm.plan(calls | {"share": ac.Call("reduce_scatter", np.ones(4))})
    comm.barrier().wait()
    if me == 2:
        die()
    with pytest.raises(ac.MembershipChanged):
        plan.run().wait()
    comm.sync().wait()
    with pytest.raises(ac.InvalidArgument, match="make it again"):
        plan.run().wait()
    return str(plan), sorted(plan.links)


@pytest.mark.parametrize(("ranks", "links"), [(3, [(0, 0)]), ([2, 1], [(0, 0), (0, 1)])])
def test_all_members_get_the_same_plan_and_can_run_it(jobs, ranks, links):
    first, second = jobs.run(planning, ranks).values()
    assert first == second
    assert first[1] == links
    assert "bias, loss" in first[0] or "loss, bias" in first[0]
