"""Reads all of a rank's figures, for its program and for its node."""

import math
import os
import time
from collections.abc import Callable, Sequence

import msgpack
import msgspec
from msgspec.structs import asdict, replace

from actorcomm.actors import Supervisor, inspection
from actorcomm.arrays.devices import this_rank
from actorcomm.cluster import heartbeat
from actorcomm.comm import offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Raised, Steps
from actorcomm.protocol.messages import POST, Reading
from actorcomm.rank.counters import read_counters
from actorcomm.rank.holdings import Holdings
from actorcomm.telemetry.figures import RECENT, Gpu, RankStats, Sample, Wait
from actorcomm.telemetry.history import INTERVAL_S, MAX_SAMPLES
from actorcomm.telemetry.stats import Stats
from actorcomm.telemetry.stopwatch import Stopwatch

GATHERED_SAMPLES = 100
MAX_REPORTED_LINKS = 256  # the busiest


class Gauges:
    def __init__(
        self,
        engine: Engine,
        holdings: Holdings,
        supervisor: Callable[[], Supervisor],
        report: Callable[[Reading], None] | None,
    ) -> None:
        self.stopwatch: Stopwatch | None = None  # of the trainer that has stepped last
        self._engine, self._holdings, self._meter = engine, holdings, engine.wiring.meter
        self._supervisor, self._report = supervisor, report
        self._baseline: RankStats | None = None
        self._wait: Wait | None = None
        self._began, self._reported_at = time.time(), -math.inf

    def stats(self, stopwatch: Stopwatch | None, reset: bool, kept: int = MAX_SAMPLES) -> Stats:
        from actorcomm.telemetry.machine import with_machine  # psutil would delay a rank's start.

        stopwatch = stopwatch or self.stopwatch
        figures = whole = self._read(stopwatch, kept)
        if self._baseline is not None:
            figures = figures.since(replace(self._baseline, training=None))
            began = self._baseline.time
            figures = replace(figures, began=began, history=_after(began, figures.history))
        if stopwatch is not None and stopwatch.baseline is not None and whole.training is not None:
            earlier, reset_at = stopwatch.baseline
            if training := whole.training.since(earlier):
                training = replace(
                    training, began=reset_at, history=_after(reset_at, training.history)
                )
            figures = replace(figures, training=training)
        if reset:
            self._baseline = whole
            if stopwatch is not None:
                stopwatch.baseline, stopwatch.layers = (whole.training, whole.time), {}
        return Stats({self._engine.standing.member.rank: with_machine(figures, os.getpid())})

    def gathering(self, stopwatch: Stopwatch | None) -> Pending:
        name, own = "gather_stats()", self.stats(stopwatch, False, GATHERED_SAMPLES)
        data = msgpack.packb(msgspec.to_builtins(own), unicode_errors="replace")

        def procedure(party: Party) -> Steps:
            told = yield from offers.tell(name, data, party)
            if isinstance(told, Raised):
                return told
            each_one = (msgspec.msgpack.decode(each, type=Stats) for each in told)
            return Stats({rank: f for each in each_one for rank, f in each.ranks.items()})

        return Pending(Operation(name), procedure)

    def tick(self, waits: Sequence[tuple[heartbeat.Wait, float]]) -> None:
        """On the rank's loop, where each system call could wait 5 ms for the GIL. It makes none."""
        meter, me = self._meter, self._engine.standing.member.rank
        stuck = [
            Wait(wait.operation, tuple(rank for rank in wait.absent if rank != me), seconds)
            for wait, seconds in waits
            # A recv may be posted long before it is needed.
            if not wait.is_moving and (meter.waiters or wait.group != POST)
        ]
        self._wait = max(stuck, key=lambda wait: wait.seconds, default=None)
        meter.sample()
        if self._report is not None and (now := meter.now()) - self._reported_at > 0.9 * INTERVAL_S:
            self._reported_at, figures = now, self._read(self.stopwatch, 2 * RECENT)
            busiest = sorted(figures.links.items(), key=lambda item: -item[1].seconds)
            training = figures.training and replace(figures.training, layers={})
            brief = replace(
                figures,
                links=dict(busiest[:MAX_REPORTED_LINKS]),
                recoveries=figures.recoveries[-RECENT:],
                training=training,
            )
            plain = msgspec.to_builtins(brief, str_keys=True)
            view = 0 if (current := self._engine.standing.view) is None else current.number
            self._report(Reading(plain, training.steps if training else None, view))

    def _read(self, stopwatch: Stopwatch | None, kept: int) -> RankStats:
        meter, holdings, now = self._meter, self._holdings, self._meter.now()
        memory = {
            "buffers": self._engine.pool.idle_bytes,
            **(stopwatch.memory if stopwatch else {}),
        }
        return RankStats(
            time=time.time(),
            seconds=meter.seconds_at(now),
            communication_seconds=meter.exposed_at(now) if meter.sees_waits else None,
            step=self._engine.standing.step,
            **asdict(read_counters(holdings.earlier, holdings.ledger, meter)),
            links=meter.links(),
            bytes_paged_in=holdings.paged[0],
            bytes_paged_out=holdings.paged[1],
            failures=meter.failures,
            replacements=meter.replacements,
            actor_restarts=inspection.count_restarts(self._supervisor()),
            lost_seconds=meter.lost_s,
            recoveries=tuple(meter.recoveries),
            memory=memory,
            gpu=None if this_rank.gpu is None else Gpu(this_rank.gpu.bus_id),
            wait=self._wait,
            checkpoint=meter.checkpoint,
            training=stopwatch.read(kept) if stopwatch else None,
            history=meter.history.last(kept),
            collective_seconds=meter.collective_seconds(),
            began=self._began,
        )


def _after(moment: float, history: Sequence[Sample]) -> tuple[Sample, ...]:
    return tuple(each for each in history if each.time - each.seconds >= moment)
