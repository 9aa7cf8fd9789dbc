"""References from other threads and loops, and the worker thread."""

import asyncio
import threading

import pytest
import uvloop

import actorcomm as ac
from actorcomm.actors import LoopThread, Worker, call_until_answered
from tests.actors.probes import PATIENCE_S, Gate, crash, death, on_both_loops


@pytest.fixture
def elsewhere(journal):
    """A supervisor on a thread of its own."""
    thread, top = LoopThread("elsewhere"), ac.Supervisor(journal.children("a"), max_restarts=9)
    thread.submit(top.__aenter__()).result(PATIENCE_S)
    yield top
    thread.submit(top.__aexit__()).result(PATIENCE_S)
    thread.stop()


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
