"""A library's process, which does as the benchmark says. Arguments: its module, and the address."""

import asyncio
import contextlib
import importlib
import random
import sys
import time
from typing import Any

from actorcomm.actors import run
from actorcomm.cli.bench.actors import memory
from actorcomm.cli.bench.actors.work import Driver
from actorcomm.cli.bench.crew import Line


async def take_turn(driver: Driver, way: str, times: int) -> dict[str, Any]:
    first = random.randrange(1000, 1_000_000)
    began, cpu_began = time.perf_counter(), time.process_time()
    is_correct = await getattr(driver, way)(range(first, first + times))
    cpu_seconds = time.process_time() - cpu_began
    return {"correct": is_correct, "wall": time.perf_counter() - began, "cpu": cpu_seconds}


async def obey(module: str, line: Line) -> None:
    library, drivers = importlib.import_module(f"{__package__}.{module}"), {}
    async with contextlib.AsyncExitStack() as stack:
        # The loop goes on between turns, since connections may need it for their heartbeats.
        while order := await asyncio.to_thread(next, iter(line), None):
            if (task := order.pop("task")) in ("crowd", "flood"):
                line.send(**await getattr(memory, task)(**order))
                continue
            if task not in drivers:
                drivers[task] = await stack.enter_async_context(getattr(library, task)())
            line.send(**await take_turn(drivers[task], **order))


if __name__ == "__main__":
    run(obey(sys.argv[1], Line.to_benchmark(sys.argv[2])))
