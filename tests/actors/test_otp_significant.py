"""Significant children, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import actors, after, crash, finish, kill, pool, significant, states


def test_otp_29_significant_needs_auto_shutdown_and_a_child_that_can_end(journal):
    with pytest.raises(ac.InvalidArgument, match="is permanent"):
        journal.child("a", significant=True)
    for build in (lambda child: ac.Supervisor([child]), ac.Pool):
        with pytest.raises(ac.InvalidArgument, match="auto_shutdown is never"):
            build(significant(journal, "a"))


@pytest.mark.parametrize(("restart", "ending"), [("transient", finish), ("temporary", crash)])
async def test_otp_30_any_significant_child_that_ends_for_good_ends_the_supervisor(
    journal, restart, ending
):
    children = [
        journal.child("plain", restart="transient"),
        significant(journal, "a"),
        significant(journal, "b", restart),
    ]
    inner = pool("p", children, "transient", auto_shutdown="any_significant")
    async with ac.Supervisor([inner, journal.child("w")]) as top:
        assert await after(journal, top["p/plain"], finish) == "stop plain normal"
        assert await after(journal, top["p/a"], kill) == "start a"
        (watcher,) = await actors(top, "w")
        watcher.monitor(top["p"])
        assert (await after(journal, top["p/b"], ending)).endswith(", stop a shutdown")
        assert [down.reason for down in watcher.kept] == ["shutdown"]


async def test_otp_31_all_significant_waits_for_those_running_or_restarting(journal, clock):
    children = [journal.child("plain"), *(significant(journal, n, backoff=1) for n in "ab")]
    async with ac.Supervisor(children, auto_shutdown="all_significant") as top:
        await after(journal, top["b"], kill)
        assert await after(journal, top["a"], finish) == "stop a normal"
        await clock.advance(1)
        assert await after(journal, top["b"], finish) == "stop b normal, stop plain shutdown"
        await top.wait()


@pytest.mark.parametrize("mode", ["any_significant", "all_significant"])
async def test_otp_32_a_significant_child_that_is_stopped_triggers_nothing(journal, mode):
    children = [journal.child("a"), *(significant(journal, n, "temporary") for n in "bc")]
    async with ac.Supervisor(children, strategy="one_for_all", auto_shutdown=mode) as top:
        await top.terminate_child("b")
        assert await after(journal, top["a"], kill) == "stop c shutdown, start a"
        assert states(top) == {"a": "running"}
