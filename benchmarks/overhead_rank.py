"""One rank of `benchmarks.overhead`, which bypasses the statistics or times them when told to."""

import contextlib
import inspect
import operator
import sys
import textwrap
import threading
import time
from collections import Counter
from unittest import mock

import numpy as np

import actorcomm as ac
from actorcomm.cli.bench.crew import Line
from actorcomm.comm import channel
from actorcomm.comm.channel import Channel
from actorcomm.rank.gauges import Gauges
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.stopwatch import Stopwatch
from actorcomm.training.stepping import Stepper

ALL_REDUCE = "all-reduce"
WARM_UP_CALLS = 100  # Python specialises a function anew once its class has changed.

# Each way into the statistics that a healthy job takes, apart from those that return a callable.
ENTRIES = (
    *((Meter, name) for name in ("count", "count_attempt", "span")),
    *((Stopwatch, name) for name in ("begin_step", "enter")),
    (Stepper, "note_end"),
    (Gauges, "reading"),
)


def all_reduce_without_statistics():
    """A copy of `Channel.all_reduce` that neither reads the clock nor counts."""
    source = textwrap.dedent(inspect.getsource(Channel.all_reduce))
    for ours, bare in {
        "began, header = self._now(), reduction.header": "header = reduction.header",
        "count(began)": "",
        "pending), began)": "pending), self._now())",  # only when the peer is late
    }.items():
        if source.count(ours) != 1:
            raise ac.ActorcommError(f"Channel.all_reduce no longer has `{ours}`; edit {__file__}")
        source = source.replace(ours, bare)
    defined = {}
    exec(source, vars(channel), defined)
    return defined["all_reduce"]


def bypasses():
    nothing = contextlib.nullcontext()
    return {
        **dict.fromkeys(ENTRIES, lambda *arguments: None),
        (Meter, "blocking"): lambda meter: nothing,
        (Meter, "direct_counter"): lambda *arguments: lambda began: None,
        (Channel, "all_reduce"): all_reduce_without_statistics(),
    }


class Timers:
    """The CPU time of the outermost calls into the statistics, on any thread, timers included."""

    def __init__(self):
        self.seconds, self.calls = Counter(), Counter()
        self._thread = threading.local()

    def replacements(self):
        timed = {
            (owner, name): self._timed(f"{owner.__name__}.{name}", getattr(owner, name))
            for owner, name in ENTRIES
        }
        real, half = Meter.blocking, self._timed("Meter.blocking", operator.call)

        def begin(meter):
            (manager := real(meter)).__enter__()
            return manager

        @contextlib.contextmanager
        def blocking(meter):
            manager = half(begin, meter)
            yield
            half(manager.__exit__, None, None, None)

        def direct_counter(*arguments, make=Meter.direct_counter):
            return self._timed("Meter.direct_counter", make(*arguments))

        return {**timed, (Meter, "blocking"): blocking, (Meter, "direct_counter"): direct_counter}

    def _timed(self, name, function):
        def timed(*arguments):
            if getattr(self._thread, "is_inside", False):
                return function(*arguments)
            self._thread.is_inside, began = True, time.thread_time()
            try:
                return function(*arguments)
            finally:
                self.seconds[name] += time.thread_time() - began
                self.calls[name] += 1
                self._thread.is_inside = False

        return timed


@contextlib.contextmanager
def replaced(replacements):
    with contextlib.ExitStack() as stack:
        for (owner, name), replacement in replacements.items():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def reducing(comm):
    x, out = np.array([1, 2], np.float32) * (comm.rank + 1), np.empty(2, np.float32)

    def work(times):
        out[:] = 0
        for _ in range(times):
            comm.all_reduce(x, out=out).wait()
        if out.tolist() != [3, 6]:
            raise ac.ActorcommError(f"the sum is wrong: {out}")

    return work, WARM_UP_CALLS


def training(comm, name):
    from actorcomm.cli.bench.scaling.with_torch import computing

    take_step = computing(comm, name).take_step

    def work(times):
        for _ in range(times):
            take_step()

    return work, 1


def main(case, address):
    # The heartbeat keeps the bound `tick`, so that has to look up what is in force.
    Gauges.reading, Gauges.tick = Gauges.tick, lambda gauges, waits: gauges.reading(waits)
    with ac.connect() as comm:
        work, warm_up = reducing(comm) if case == ALL_REDUCE else training(comm, case)
        timers = Timers()
        modes = {"real": {}, "bypassed": bypasses(), "timed": timers.replacements()}
        line = Line.to_benchmark(address)

        def operations():
            return sum(each.count for each in comm._tree.meter.traffic()[0].values())

        for order in line:
            with replaced(modes[order["mode"]]):
                comm.barrier().wait()
                comm._channel._party.directs.clear()  # They hold the last mode's counters.
                before = operations()
                work(warm_up)
                timers.seconds.clear()
                timers.calls.clear()
                began = time.perf_counter()
                work(order["times"])
                seconds = (time.perf_counter() - began) / order["times"]
                spent = {"spent_s": {**timers.seconds}, "calls": {**timers.calls}}
                counted = operations() - before
            line.send(seconds=seconds, counted=counted, **spent)
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
