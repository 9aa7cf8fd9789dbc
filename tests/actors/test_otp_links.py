"""Links, monitors and the order of signals, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    Probe,
    actors,
    after,
    crash,
    death,
    do,
    finish,
    kill,
    on_both_loops,
    settle,
    states,
    stop_with,
    temporaries,
)


@pytest.mark.parametrize(("unlinker", "victim"), [(None, 0), (None, 1), (0, 0), (0, 1), (1, 0)])
async def test_otp_52_a_pair_has_one_two_way_link_that_either_can_remove(journal, unlinker, victim):
    async with ac.Supervisor(temporaries(journal, "ab")) as top:
        pair = a, b = await actors(top, "ab")
        a.trap_exits = b.trap_exits = True
        for near, far in [(a, b), (a, b), (b, a), (a, a)]:
            near.link(far.myself())
        if unlinker is not None:
            pair[unlinker].unlink(pair[1 - unlinker].myself())
        (ref := pair[victim].myself()).kill()
        await settle()
        assert pair[1 - victim].kept == ([ac.Exit(ref, "killed")] if unlinker is None else [])


async def test_otp_52_spawn_link_misses_no_exit(journal):
    journal.hooks["start s"] = crash
    async with ac.Supervisor(journal.children("a")) as top:
        (a,) = await actors(top, "a")
        a.trap_exits = True
        failing, killed = (a.spawn_link(Probe(name, journal)) for name in "sk")
        killed.kill()
        await settle()
        assert {each.ref: str(each.reason) for each in a.kept} == {
            failing: "boom",
            killed: "killed",
        }


@pytest.mark.parametrize("reason", ["normal", "shutdown", "tired"])
async def test_otp_53_a_linked_actor_dies_with_any_reason_but_normal(journal, reason):
    async with ac.Supervisor(temporaries(journal, "abw")) as top:
        a, watcher = await actors(top, "aw")
        a.link(top["b"])
        watcher.monitor(top["a"])
        assert await after(journal, top["b"], stop_with(reason)) == f"stop b {reason}"
        assert [down.reason for down in watcher.kept] == ([] if reason == "normal" else [reason])


@pytest.mark.parametrize("reason", ["normal", "tired"])
async def test_otp_54_a_trapped_exit_joins_the_back_of_the_mailbox(journal, reason):
    async with ac.Supervisor(temporaries(journal, "ab")) as top:
        (a,) = await actors(top, "a")
        a.trap_exits = True
        a.link(top["b"])
        top["a"].cast(gate := Gate())
        top["a"].cast("earlier")
        await after(journal, top["b"], stop_with(reason))
        gate.open()
        assert await top["a"].call("later") == ["earlier", ac.Exit(top["b"], reason), "later"]


async def test_otp_55_a_kill_cannot_be_trapped_but_its_echo_can(journal):
    async with ac.Supervisor(temporaries(journal, "ab")) as top:
        a, b = await actors(top, "ab")
        a.trap_exits = b.trap_exits = True
        a.link(top["b"])
        top["b"].kill()
        await settle()
        assert (a.kept, states(top)) == ([ac.Exit(top["b"], "killed")], {"a": "running"})


async def test_otp_56_linking_to_nobody_gives_noproc_and_a_removed_link_is_silent(journal):
    async with ac.Supervisor(temporaries(journal, "abc")) as top:
        a, c = await actors(top, "ac")
        a.link(top["b"])
        top["b"].kill()
        a.unlink(top["b"])  # The exit is on its way.
        await settle()
        a.trap_exits = True
        a.link(top["b"])
        c.link(top["b"])
        await settle()
        assert (a.kept, states(top)) == ([ac.Exit(top["b"], "noproc")], {"a": "running"})


async def test_otp_57_each_monitor_gives_one_down_and_kills_nobody(journal):
    async with ac.Supervisor(temporaries(journal, "abw")) as top:
        (watcher,) = await actors(top, "w")
        monitors = [watcher.monitor(top["a"]) for _ in range(2)]
        watcher.monitor(top["b"])
        reason = (await death(top["a"].call(crash))).reason
        await settle()
        assert watcher.kept == [ac.Down(monitor, top["a"], reason) for monitor in monitors]
        await after(journal, top["w"], crash)
        assert await top["b"].call(1) == [1]


async def test_otp_58_monitoring_nobody_gives_noproc_and_a_cancelled_monitor_is_silent(journal):
    async with ac.Supervisor(temporaries(journal, "aw")) as top:
        (watcher,) = await actors(top, "w")
        early, late = (watcher.monitor(top["a"]) for _ in range(2))
        early.cancel()
        top["a"].kill()
        late.cancel()
        monitor = watcher.monitor(top["a"])
        await settle()
        assert watcher.kept == [ac.Down(monitor, top["a"], "noproc")]


@pytest.mark.parametrize("tie", [ac.Actor.link, ac.Actor.monitor])
async def test_otp_59_a_name_is_free_before_anybody_hears_of_the_death(journal, tie):
    class Heir(ac.Actor):
        trap_exits = True

        async def on_start(self):
            tie(self, self.lookup("a"))

        async def handle(self, signal):
            await self.supervisor().start_child(journal.child("a"))

    async with ac.Supervisor([*temporaries(journal, "a"), ac.Child("heir", Heir)]) as top:
        assert await after(journal, top["a"], kill) == "start a"
        assert top.status().children[0].restarts == 0


@on_both_loops
async def test_otp_60_an_actors_last_message_comes_before_its_down(journal):
    async def chatter(actor):
        for number in range(200):
            top["w"].cast(number)

    journal.hooks["stop a normal"] = do(lambda _: top["w"].cast("last"))
    async with ac.Supervisor(temporaries(journal, "aw")) as top:
        (watcher,) = await actors(top, "w")
        monitor = watcher.monitor(top["a"])
        top["a"].cast(chatter)
        await after(journal, top["a"], finish)
        assert watcher.kept == [*range(200), "last", ac.Down(monitor, top["a"], "normal")]
