"""One rank of the benchmark. It runs both our side and the rival's."""

import contextlib
import sys
import time
from typing import Any

import numpy as np
from msgspec.structs import asdict

from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.codecs.cases import CASES, group_for_the_hook, matrix
from actorcomm.cli.bench.crew import Line
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.connect import connect

WARM_UP_CALLS = 2


def take_turn(comm: Communicator, x: Array, name: str, is_ours: bool, times: int) -> dict[str, Any]:
    case = CASES[name]
    if comm.index and not case.is_collective:
        return {"seconds": 0.0, "correct": True}
    call, is_right = case.prepare(comm, x, is_ours)
    for _ in range(WARM_UP_CALLS):
        call()
    began = time.perf_counter()
    for _ in range(times):
        value = call()
    seconds = (time.perf_counter() - began) / times
    if case.is_collective:
        comm.barrier().wait()  # No rank's check may take a core from one that is still timed.
    return {"seconds": seconds, "correct": is_right(value)}


def survey(comm: Communicator, x: Array, codec: str, times: int) -> dict[str, Any]:
    """The error is that of the first call, against the true mean."""
    mean = comm.all_reduce(x, "mean").wait()
    with comm.group(comm.members) as group:  # Its residual goes with it.
        first = group.all_reduce(x, "mean", codec=codec, key="x").wait()
        error = float(np.linalg.norm(first - mean) / np.linalg.norm(mean))
        for _ in range(WARM_UP_CALLS):
            group.all_reduce(x, "mean", out=first, codec=codec, key="x").wait()
        before = [*comm.stats().codecs.values()][-1]
        for _ in range(times):
            group.all_reduce(x, "mean", out=first, codec=codec, key="x").wait()
    spent = asdict([*comm.stats().codecs.values()][-1] - before)
    return {
        "ratio": spent["bytes_before"] / spent["bytes_after"],
        "error": error,
        "encode_seconds": spent["encode_seconds"] / times,
        "decode_seconds": spent["decode_seconds"] / times,
    }


def main(nbytes: str, with_torch: str, address: str) -> None:
    with connect(transport="tcp") as comm, contextlib.ExitStack() as stack:
        if with_torch == "True":
            import torch

            torch.set_num_threads(1)
            stack.enter_context(group_for_the_hook(comm, f"{address}.gloo"))
        x, line = matrix(int(nbytes), comm.rank), Line.to_benchmark(address)
        for order in line:
            line.send(**(survey if "codec" in order else take_turn)(comm, x, **order))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
