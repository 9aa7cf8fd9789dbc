"""One rank of a job whose scaling is measured."""

import hashlib
import statistics
import sys
import time
from typing import Any

import actorcomm as ac
from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.scaling.measure import SLEEP
from actorcomm.cli.bench.scaling.training import Training, sleeping


def check(training: Training, steps: int, is_leader: bool) -> dict[str, Any]:
    """The steps must be the first."""
    for _ in range(steps):
        training.take_step()
    return {"digest": _digest(training), "error": training.error(steps) if is_leader else None}


def take_turn(training: Training, steps: int) -> dict[str, Any]:
    training.take_step()  # It holds the idle time, warms the caches and lines the ranks up.
    training.trainer.stats(reset=True)
    began = time.perf_counter()
    for _ in range(steps):
        training.take_step()
    seconds = (time.perf_counter() - began) / steps
    each_one = [each.training for each in training.trainer.gather_stats().ranks.values()]
    shares = [each.parts["communication"] / each.seconds for each in each_one]
    return {
        "seconds": seconds,
        "global_batch": each_one[0].samples // steps,
        "communication_share": statistics.fmean(shares),
        "digest": _digest(training),
    }


def _digest(training: Training) -> str:
    return hashlib.sha256(training.weights().tobytes()).hexdigest()


def main(workload: str, sleep_s: str, transport: str, address: str) -> None:
    with ac.connect(transport=transport) as comm:
        if workload == SLEEP:
            training = sleeping(comm, float(sleep_s))
        else:
            from actorcomm.cli.bench.scaling.with_torch import computing

            training = computing(comm, workload)
        line = Line.to_benchmark(address)
        for order in line:
            if "check" in order:
                line.send(**check(training, order["check"], comm.rank == comm.leader))
            else:
                line.send(**take_turn(training, order["steps"]))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
