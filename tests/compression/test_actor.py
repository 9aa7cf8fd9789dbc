import asyncio
import time

import pytest

import actorcomm as ac
from actorcomm.actors import Worker, call_until_answered
from actorcomm.compression.actor import Compressor, Work
from actorcomm.telemetry.meter import Meter


@pytest.fixture
async def compressor():
    worker = Worker("compressor")
    child = ac.Child(
        "compressor", Compressor, kwargs={"worker": worker, "meter": Meter(time.monotonic)}
    )
    async with ac.Supervisor([child], max_restarts=1000) as top:
        yield top["compressor"]
    worker.stop()


@pytest.mark.parametrize("pauses", range(6))
async def test_work_is_done_once_whenever_the_actor_is_killed(compressor, pauses):
    runs = []
    work = Work(lambda: runs.append("ran") or len(runs))
    call = asyncio.create_task(call_until_answered(compressor, work))
    for _ in range(pauses):
        await asyncio.sleep(0)
    compressor.kill()
    await call
    await call_until_answered(compressor, work)
    assert (work.result(), runs) == (1, ["ran"])


async def test_an_error_goes_to_the_sender(compressor):
    await compressor.call(work := Work(lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        work.result()
