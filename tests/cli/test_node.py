"""`actorcomm node`: what it starts, how it ends, and its job as one child among others."""

import contextlib
import os
import re
import signal

import pytest

import actorcomm as ac
from tests.jobs import mark, until
from tests.node.trees import actor, child, ranks, section, site  # noqa: F401

# ruff: noqa: F811


def said(node, word):
    return re.findall(rf"^(\w+) {word}$", node.output, re.MULTILINE)


def test_crashes_are_logged_and_children_stop_in_reverse_order(site):
    inner = child("supervisor", name="inner") + actor("b", "supervisor.children")
    node = site.start(actor("a"), inner, actor("c"))
    node.await_output("c started")
    with pytest.raises(ac.ActorDied):
        site.call("inner/b", "crash")
    node.await_output(r"\[node\] restarting actor '(inner/)?b' after: ValueError: told to")
    assert "[node] actor 'inner/b' crashed\n[node] Traceback" in node.output
    site.await_entry("inner/b", state="running", restarts=1)
    node.terminate()
    assert node.exit_code() == 0
    assert said(node, "started") == ["a", "b", "c", "b"]
    assert said(node, "stopped")[-3:] == ["c", "b", "a"]


def test_a_failure_ends_the_node_with_its_cause(site):
    node = site.start(actor("a"), actor("b", kwargs={"fails": True}))
    wrong = site.start(actor("a", restrat="permanent"))
    assert (node.exit_code(), wrong.exit_code()) == (1, 2)
    assert "child 'b' failed to start: OSError: no such device" in node.output
    assert said(node, "stopped") == ["a"]
    assert "restrat" in wrong.output
    assert "Traceback" not in wrong.output

    node = site.start(section("supervisor", max_restarts=0), actor("a"), ranks(1, "idle"))
    node.await_output("idling")
    with pytest.raises(ac.ActorDied):
        site.call("a", "crash")
    assert node.exit_code() == 1
    assert "[0] got SIGTERM" in node.output
    assert re.search(r"gave up.*'a'.*ValueError: told to", node.output.splitlines()[-1])


def test_a_child_that_will_not_stop_is_killed_in_its_time_or_by_a_second_signal(site):
    lingering = {"kwargs": {"lingers": True}}
    timed = site.start(actor("a"), actor("b", shutdown=0.2, **lingering))
    patient = site.start(actor("a"), actor("b", shutdown=200, **lingering))
    for node in timed, patient:
        node.await_output("b started")
        node.terminate()
        node.await_output("b lingers")
    patient.send_signal(signal.SIGINT)
    assert (timed.exit_code(), patient.exit_code(60)) == (143, 143)
    assert (said(timed, "stopped"), said(patient, "stopped")) == (["a"], [])
    assert "actor 'b' did not stop in 0.2 s" in timed.output


def test_a_signal_during_a_start_that_hangs_stops_the_others_in_order(site):
    node = site.start(actor("a"), actor("b"), actor("c", shutdown=0.1, kwargs={"hangs": True}))
    node.await_output("c hangs")
    node.terminate()
    assert (node.exit_code(), said(node, "stopped")) == (143, ["b", "a"])
    assert "actor 'c' was still starting 0.1 s after" in node.output


@pytest.mark.parametrize(
    ("order", "why"),
    [("kill the top", "was killed"), (["stop the top", "disk is gone"], "'disk is gone'")],
)
def test_a_node_whose_top_supervisor_fails_says_why(site, order, why):
    node = site.start(actor("a"))
    node.await_output("a started")
    with contextlib.suppress(ac.ActorDied):
        site.call("a", order)
    assert node.exit_code() == 1
    assert re.search(f"this node has failed: its top supervisor .*{why}", node.output)


@pytest.mark.parametrize(
    ("keys", "codes", "runs", "code"),
    [
        ({}, [7], 1, 7),
        ({"restart": "transient"}, [3, 0], 2, 0),
        ({"restart": "permanent"}, [0, 0], 2, 1),
        ({"significant": True}, [7], 1, 7),
    ],
    ids=["by default", "transient", "permanent, until the supervisor gives up", "significant"],
)
def test_the_end_of_the_job(site, keys, codes, runs, code):
    top = section("supervisor", period=300, auto_shutdown="any_significant")
    node = site.start(top, actor("a"), ranks(1, "count", *codes, **keys))
    assert node.exit_code() == code, node.output
    assert (site.folder / "runs").read_text() == "x" * runs
    assert said(node, "stopped") == ["a"]


def test_a_node_can_outlive_its_job_and_run_it_again(site):
    node = site.start(ranks(1, "count", 4, 0, significant=False))
    node.await_output("job 'trainers' ended with code 4")
    site.await_entry("trainers", state="stopped")
    assert site.entry("trainers/0")["exit_code"] == 4
    site.ask("restart", "trainers")
    node.await_output("job 'trainers' ended with code 0")
    site.await_entry("trainers", state="stopped")
    node.terminate()
    assert node.exit_code() == 0


def test_the_job_restarts_along_with_its_siblings(site):
    top = section("supervisor", strategy="rest_for_one")
    node = site.start(top, actor("a"), ranks(1, "idle"))
    node.await_output("idling")
    site.call("a", "crash", cast=True)
    node.await_output(r"(?s)got SIGTERM.*a started.*idling")
    node.terminate()
    assert node.exit_code() == 143
    assert said(node, "stopped") == ["a", "a"]


def test_nodes_share_a_job_and_actors_and_a_blocked_loop_costs_the_job_nothing(site):
    own = actor("own", "rank")
    both = {"node_timeout": 4}
    first = section("node", name="first", listen="127.0.0.1:0", start_ranks=2, **both)
    founder = site.start(first, actor("a"), ranks(1, "train", restart="transient"), own)
    service = site.start(section("node", name="third", listen="127.0.0.1:0"), actor("c"))
    peers = [f"127.0.0.1:{node.port}" for node in (service, founder)]
    second = section("node", name="second", join=peers, **both)
    job = ranks(1, "train", restart="transient") + 'env = { ASK = "c@third" }\n'
    joiner = site.start(second, actor("b"), job, own)
    joiner.await_output(r"\[1\] c@third is c\n\[1\] size 2")
    assert site.call("b", ["call", "a@first", "hello"], "second") == "a"
    assert site.call("b", ["call", "a@first", ["call", "b@second", ""]], "second") == "a cycle"
    assert site.ask("status", node="second")["nodes"] == ["first", "third"]

    site.ask("restart", "trainers", "first")  # The job goes on, and this node joins it again.
    until(lambda: joiner.output.count("size 2") == 2, "the new rank")
    for name, node, path in ("first", founder, "a"), ("second", joiner, "b"):
        site.call(path, "block", name, cast=True)
        node.await_output(f"{path} blocks")
    assert site.ask("status", node="first")["blocked"] == "actor 'a' blocks the tree's loop"
    stacks = "\n".join(site.ask("stacks", "b", "second"))
    assert re.search(r"actor b: running.*\n.* in handle: .*\n.* in block: time.sleep", stacks)
    os.kill(site.entry("trainers/1", "second")["pid"], signal.SIGKILL)
    until(lambda: joiner.output.count("size 2") == 3, "the replacement")
    assert "incarnation 2" in site.ask("restart", "trainers/1", "second")
    until(lambda: joiner.output.count("size 2") == 4, "the next replacement")
    mark(site.folder / "enough")
    assert (founder.exit_code(), joiner.exit_code()) == (1, 1)
    assert "actor 'b' blocks the tree's loop, and did not let it stop in 5 s" in joiner.output
    assert "is lost" not in founder.output


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
def test_the_rank_section_shapes_each_rank_and_no_strategy_changes_a_result(site, strategy):
    rank = section("rank", strategy=strategy, on_failure="shrink", failure_timeout=9, op_timeout=7)
    node = site.start(ranks(2, "compare"), rank, actor("own", "rank"))
    assert node.exit_code() == 0, node.output[-3000:]
    assert "[1] options shrink 9.0 40.0" in node.output
    assert node.output.count("the same weights") == 2


def test_an_actor_that_cannot_start_in_a_rank_fails_the_job(site):
    node = site.start(ranks(1, "train"), actor("own", "rank", kwargs={"fails": True}))
    assert node.exit_code() == 1
    assert "rank 0 failed with StartFailed: child 'own' failed to start: OSError" in node.output
