"""One rank of a benchmark of collectives, for any of the libraries."""

import importlib
import sys
import time
from collections import Counter

from actorcomm.cli.bench.collectives import COLLECTIVES, ITEM_BYTES, Seat
from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.libraries.base import Call, Library, Loop, Rivalry, Setting
from actorcomm.cli.bench.work import GpuWork, Work


def measure(work: Work, loop: Loop, barrier: Call, times: int) -> tuple[float, bool]:
    """Seconds per call, and whether the result was right."""
    loop(1)  # While a library is idle its buffers may be freed, as they would not be in a loop.
    work.refill()
    barrier()
    began = time.perf_counter()
    result = loop(times)
    seconds = (time.perf_counter() - began) / times
    barrier()  # No rank's check may take a core from one that is still timed.
    if work.in_place:  # Repeated sums have overflowed, so one more call is what gets checked.
        work.refill()
        result = loop(1)
    return seconds, work.is_right(result)


def serve(library: Library, setting: Setting, line: Line) -> None:
    line.send(name=library.name)
    case = None
    for order in line:
        if case != order["case"]:
            name, nbytes, in_place = case = order["case"]
            seat = Seat(library.rank, setting.ranks, nbytes // ITEM_BYTES)
            work = (GpuWork if setting.gpus else Work)(COLLECTIVES[name], seat, in_place)
        ran: Counter[str] = Counter()
        loop = library.loop(work, order["algorithm"] and Rivalry(order["algorithm"], ran))
        seconds, correct = measure(work, loop, library.barrier, order["times"])
        line.send(seconds=seconds, correct=correct, ran=ran)


def main(module: str, ranks: str, transport: str, interface: str, gpus: str, address: str) -> None:
    start = importlib.import_module(f"actorcomm.cli.bench.libraries.{module}").start
    setting = Setting(int(ranks), transport, interface, int(gpus), address)
    with start(setting) as library:
        line = Line.to_benchmark(address)
        serve(library, setting, line)
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
