"""References from other threads and loops, and the worker thread."""

import asyncio
import threading

import pytest
import uvloop

import actorcomm as ac
from actorcomm.actors import LoopThread, Worker, call_until_answered
from actorcomm.actors.inbox import soon
from tests.actors.probes import (
    PATIENCE_S,
    Gate,
    actors,
    begun,
    crash,
    death,
    do,
    on_both_loops,
    settle,
)


@pytest.fixture
def worker():
    worker = Worker("worker")
    yield worker
    worker.stop()


def test_run_uses_uvloop():
    async def main():
        return type(asyncio.get_running_loop())

    assert ac.run(main()) is uvloop.Loop


@on_both_loops
async def test_a_call_from_another_loop_has_every_usual_outcome(elsewhere):
    async def where(actor):
        return threading.current_thread().name

    async def refuse(actor):
        raise ac.Refuse("no")

    ref = elsewhere["a"]
    assert await ref.call(where, timeout=None) == "elsewhere"
    with pytest.raises(ac.Refuse, match="no"):
        await ref.call(refuse, timeout=None)
    with pytest.raises(ac.CallTimeout):
        await ref.call(Gate(), timeout=0.01)
    ref.kill()
    assert await call_until_answered(ref, 1) == [1]
    assert isinstance((await death(ref.call(crash, timeout=None))).reason, ValueError)


async def test_casts_from_many_threads_all_arrive_in_each_senders_order(elsewhere):
    def send(sender):
        for number in range(200):
            elsewhere["a"].cast((sender, number))

    await asyncio.gather(*(asyncio.to_thread(send, sender) for sender in range(4)))
    kept = await elsewhere["a"].call((None, None), timeout=None)
    for sender in range(4):
        assert [number for who, number in kept if who == sender] == list(range(200))


async def test_a_reference_outlives_its_loop(journal):
    thread, top = LoopThread("brief"), ac.Supervisor(journal.children("a"))
    ref = thread.submit(top.__aenter__()).result(PATIENCE_S)["a"]
    thread.stop()
    ref.cast(1)
    ref.kill()
    assert (await death(call_until_answered(ref, 1))).reason == "noproc"


@on_both_loops
async def test_a_worker_runs_jobs_in_order_on_its_own_thread(worker):
    done = []

    def job(number):
        done.append((number, threading.current_thread().name))
        return -number

    assert await asyncio.gather(*(worker.run(job, n) for n in range(1, 4))) == [-1, -2, -3]
    assert done == [(1, "worker"), (2, "worker"), (3, "worker")]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyError, KeyError), (SystemExit, SystemExit), (StopIteration, RuntimeError)],
)
@on_both_loops
async def test_a_worker_passes_on_an_error_and_goes_on(worker, raised, seen):
    def job():
        raise raised

    with pytest.raises(seen):
        await worker.run(job)
    assert await worker.run(abs, -1) == 1


@on_both_loops
async def test_the_next_job_waits_for_one_whose_caller_was_cancelled(worker):
    release, done = threading.Event(), []
    orphan = asyncio.create_task(worker.run(lambda: done.append(release.wait(PATIENCE_S))))
    await asyncio.sleep(0)
    orphan.cancel()
    following = asyncio.create_task(worker.run(done.copy))
    await asyncio.sleep(0)
    release.set()
    assert await following == [True]


@pytest.mark.parametrize("run", [asyncio.run, ac.run], ids=["asyncio", "uvloop"])
def test_a_worker_outlives_the_loop_of_a_job(worker, run):
    async def abandon():
        job = asyncio.create_task(worker.run(release.wait, PATIENCE_S))
        await asyncio.sleep(0)
        job.cancel()

    release = threading.Event()
    run(abandon())
    release.set()
    assert run(worker.run(abs, -1)) == 1


@pytest.mark.parametrize("verb", ["call", "send"])
async def test_a_timeout_holds_while_the_other_loop_is_blocked(elsewhere, clock, verb):
    blocked, release = threading.Event(), threading.Event()
    elsewhere["a"].cast(do(lambda _: blocked.set() or release.wait(PATIENCE_S)))
    blocked.wait(PATIENCE_S)
    call = await begun(getattr(elsewhere["a"], verb)(1, timeout=1))
    await clock.advance(2)
    release.set()
    with pytest.raises(ac.CallTimeout, match="its event loop is blocked"):
        call.result()


async def test_a_loop_that_ends_fails_its_callers_and_monitors(journal):
    thread, far = LoopThread("brief"), ac.Supervisor(journal.children("a"))
    ref = thread.submit(far.__aenter__()).result(PATIENCE_S)["a"]
    async with ac.Supervisor(journal.children("w")) as top:
        (watcher,) = await actors(top, "w")
        watcher.monitor(ref)
        call = await begun(death(ref.call(do(ac.Actor.defer), timeout=None)))
        waiting = await begun(far.wait())
        await ref.call(1)
        thread.stop()
        watcher.monitor(ref)
        assert ((await call).reason, await waiting) == ("killed", None)
        await settle()
        assert [down.reason for down in watcher.kept] == ["killed", "noproc"]


@on_both_loops
async def test_a_tree_is_changed_fed_and_awaited_from_another_loop(journal, start_elsewhere):
    top = start_elsewhere(ac.Supervisor([], max_restarts=0))
    ref = await top.start_child(journal.child("a", mailbox=1))
    for number in range(50):
        await ref.send(number)
    assert await ref.call(50) == list(range(51))
    waiting = await begun(top.wait())
    ref.kill()
    with pytest.raises(ac.SupervisorGaveUp):
        await waiting


@pytest.mark.parametrize("verb", ["call", "send"])
@on_both_loops
async def test_a_message_from_another_loop_keeps_its_place_among_casts(elsewhere, verb):
    ref, release = elsewhere["a"], threading.Event()
    ref.cast(do(lambda _: release.wait(PATIENCE_S)))
    waiting = await begun(getattr(ref, verb)(1))
    ref.cast(2)
    release.set()
    await waiting
    assert await ref.call(3) == [1, 2, 3]


@pytest.mark.parametrize("verb", ["call", "send"])
@on_both_loops
async def test_another_loop_withdraws_what_waits_for_room(journal, start_elsewhere, verb):
    ref = start_elsewhere(ac.Supervisor([journal.child("a", mailbox=1)]))["a"]
    release = threading.Event()
    await ref.send(lambda _: asyncio.to_thread(release.wait, PATIENCE_S))
    await ref.send(1)
    (await begun(getattr(ref, verb)("cancelled"))).cancel()
    with pytest.raises(ac.CallTimeout) as late:
        await getattr(ref, verb)("late", timeout=0.01)
    release.set()
    assert await ref.call(2) == [1, 2]
    assert not late.value.delivered or "blocked" in str(late.value)


def test_one_wake_up_serves_all_that_waits_for_a_loop_and_an_error_loses_nothing(monkeypatch):
    loop, done, errors, wake_ups = asyncio.new_event_loop(), [], [], []
    loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    wake = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args: wake_ups.append(wake(*args)))
    for number in range(100):
        soon(loop, lambda number: done.append(number) or 1 / (number - 50), number)
    soon(loop, loop.stop)
    assert len(wake_ups) == 1
    loop.run_forever()
    loop.close()
    assert (done, errors) == (list(range(100)), [ZeroDivisionError])
