"""Links and monitors under strain, and actors without a name."""

import asyncio
import threading
import weakref

import pytest

import actorcomm as ac
from tests.actors.probes import (
    PATIENCE_S,
    Probe,
    actors,
    after,
    crash,
    death,
    do,
    finish,
    is_gone,
    itself,
    kill,
    on_both_loops,
    pool,
    settle,
    temporaries,
)


class Linked(ac.Actor):
    """Spawns the rest of a chain."""

    def __init__(self, left, last):
        self.left, self.last = left, last

    async def on_start(self):
        if self.left:
            self.spawn_link(Linked(self.left - 1, self.last))
        else:
            self.last.set_result(self.myself())


def test_a_death_runs_down_a_chain_of_10_000_links():
    async def main():
        last = asyncio.get_running_loop().create_future()
        head = ac.Child("head", Linked, kwargs={"left": 10_000, "last": last})
        async with ac.Supervisor([head], max_restarts=0) as top:
            (await last).kill()
            with pytest.raises(ac.SupervisorGaveUp, match="killed"):
                await top.wait()
        await settle()
        assert len(asyncio.all_tasks()) == 1

    ac.run(main())


async def test_a_ring_of_links_dies_once(journal):
    async with ac.Supervisor(journal.children("abc"), max_restarts=3) as top:
        for actor, name in zip(await actors(top, "abc"), "bca", strict=True):
            actor.link(top[name])
        assert await after(journal, top["a"], kill) in (
            "start a, start b, start c",
            "start a, start c, start b",
        )


async def test_a_spawned_actor_outlives_a_normal_exit_but_not_the_supervisor(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        ref = await top["a"].call(do(lambda actor: actor.spawn_link(Probe("s", journal))))
        await after(journal, top["a"], finish)
        assert await ref.call(lambda actor: actor.lookup("a").call(1)) == [1]
    assert (await death(ref.call(2))).reason == "noproc"


async def test_a_spawned_actor_that_fails_to_start_is_logged(journal, caplog):
    journal.hooks["start s"] = crash
    async with ac.Supervisor(journal.children("a")) as top:
        spawn = do(lambda actor: actor.spawn_link(Probe("s", journal)))
        assert await after(journal, top["a"], spawn) == "start s, start a"
    assert "actor 'Probe' crashed" in caplog.text


@pytest.mark.parametrize("turns", range(6))
@pytest.mark.parametrize("victim", ["a", "b", "p"])
@on_both_loops
async def test_a_kill_at_any_point_of_tying_leaves_nothing_behind(journal, victim, turns):
    async def tie(actor):
        actor.monitor(top["p/b"])
        await asyncio.sleep(0)
        actor.spawn_link(ac.Actor())
        await asyncio.sleep(0)
        actor.link(top["p/b"])

    before = asyncio.all_tasks()
    async with ac.Supervisor([pool("p", temporaries(journal, "ab"), "temporary")]) as top:
        both = await actors(top, ["p/a", "p/b"])
        top["p/a"].cast(tie)
        for _ in range(turns):
            await asyncio.sleep(0)
        top["p" if victim == "p" else f"p/{victim}"].kill()
        await settle()
        assert (await death(top["p/a"].call(1))).reason == "noproc"
        assert [actor._ac_cell.belongings for actor in both] == [{}, {}]
    await settle()
    assert asyncio.all_tasks() == before


async def test_nothing_is_kept_of_ties_that_have_ended(journal):
    async with ac.Supervisor(journal.children("ab")) as top:
        a, b = await actors(top, "ab")
        a.monitor(top["b"]).cancel()
        a.link(top["b"])
        b.unlink(top["a"])
        spawned = weakref.ref(await a.spawn_link(Probe("s", journal)).call(itself))
        spawned().stop()
        assert await is_gone(spawned)
        assert [actor._ac_cell.belongings for actor in (a, b, top)] == [{}] * 3


@pytest.mark.parametrize("unlinks", [False, True])
async def test_both_ends_linking_at_once_from_two_loops_make_one_link(
    journal, start_elsewhere, unlinks
):
    both = threading.Barrier(2, timeout=PATIENCE_S)
    a, b = (start_elsewhere(ac.Supervisor(temporaries(journal, name)))[name] for name in "ab")

    def link_to(other):
        def action(actor):
            actor.trap_exits = True
            both.wait()
            actor.link(other)
            both.wait()

        return do(action)

    await asyncio.gather(a.call(link_to(b)), b.call(link_to(a)))
    if unlinks:
        await b.call(do(lambda actor: actor.unlink(a)))
    await b.call(finish)
    await death(b.call(itself))
    assert await a.call("end") == (["end"] if unlinks else [ac.Exit(b, "normal"), "end"])
    assert await a.call(do(lambda actor: actor._ac_cell.belongings)) == {}


async def test_casts_from_another_loop_come_before_its_down(journal, elsewhere):
    async def chatter(actor):
        for number in range(200):
            top["w"].cast(number)
        actor.stop()

    async with ac.Supervisor(journal.children("w")) as top:
        (watcher,) = await actors(top, "w")
        monitor = watcher.monitor(ref := elsewhere["a"])
        await ref.call(chatter)
        await settle()
        assert watcher.kept == [*range(200), ac.Down(monitor, ref, "normal")]
