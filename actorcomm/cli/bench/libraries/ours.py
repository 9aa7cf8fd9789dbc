"""actorcomm, through its public calls."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import actorcomm as ac
from actorcomm.arrays.device_names import CPU
from actorcomm.arrays.devices import load_cupy
from actorcomm.cli.bench.collectives import ROOT
from actorcomm.cli.bench.libraries.base import (
    Call,
    Library,
    Loop,
    Rivalry,
    Setting,
    ping_pong,
)
from actorcomm.cli.bench.work import Work
from actorcomm.cli.gpus import take_gpu


@contextlib.contextmanager
def start(setting: Setting) -> Iterator[Library]:
    device: str | int = CPU
    if setting.gpus:
        device = take_gpu(setting.ranks, setting.gpus)
        load_cupy().cuda.Device(device).use()
    with ac.connect(transport=setting.transport, device=device) as comm:
        loop = partial(nccl_loop if setting.gpus else _loop, comm)
        yield Library("actorcomm", comm.rank, lambda: comm.barrier().wait(), loop)


def _loop(comm: ac.Communicator, work: Work, rivalry: Rivalry | None) -> Loop:
    """Each result but the last is dropped before the next call, so that the pool can reuse it."""
    if work.name == "send-recv":
        return _ping_pong_loop(comm, work)
    begin = _call(comm, work, rivalry.algorithm if rivalry else "auto")

    def loop(times: int) -> Any:
        for _ in range(times - 1):
            begin().wait()
        return begin().wait()

    if rivalry is None:
        return loop

    def counting_loop(times: int) -> Any:
        for _ in range(times):
            operation = result = None
            operation = begin()
            result = operation.wait()
            rivalry.ran[operation.algorithm] += 1
        return result

    return counting_loop


def nccl_loop(comm: ac.Communicator, work: Work, _: Rivalry | None) -> Loop:
    begin = _call(comm, work, "auto")

    def loop(times: int) -> Any:
        for _ in range(times):
            operation = begin()
            result = operation.wait()
            if operation.algorithm != "nccl":
                raise ac.ActorcommError(
                    f"the {work.name} ran as {operation.algorithm!r} and not over NCCL, so there "
                    "is nothing to compare; `actorcomm doctor` may say why"
                )
        return result

    return loop


def _ping_pong_loop(comm: ac.Communicator, work: Work) -> Loop:
    x = work.x
    call = ping_pong(
        work.seat, lambda to: comm.send(x, to).wait(), lambda source: comm.recv(source).wait()
    )

    def loop(times: int) -> Any:
        for _ in range(times - 1):
            call()
        return call()

    return loop


def _call(comm: ac.Communicator, work: Work, algorithm: str) -> Call:
    x, out, is_root = work.x, work.out, comm.rank == ROOT
    match work.name:
        case "all-reduce":
            return lambda: comm.all_reduce(x, out=out, algorithm=algorithm)
        case "reduce":
            return lambda: comm.reduce(x, ROOT, algorithm=algorithm)
        case "broadcast":
            given = x if is_root else None
            return lambda: comm.broadcast(given, ROOT, algorithm=algorithm)
        case "all-gather":
            return lambda: comm.all_gather(x, algorithm=algorithm)
        case "all-gather-list":
            return lambda: comm.all_gather_list(x, algorithm=algorithm)
        case "reduce-scatter":
            return lambda: comm.reduce_scatter(x, algorithm=algorithm)
        case "all-to-all":
            parts = work.parts(x)
            return lambda: comm.all_to_all(parts)
        case "gather":
            return lambda: comm.gather(x, ROOT)
        case "scatter":
            dealt = work.parts(x) if is_root else None
            return lambda: comm.scatter(dealt, ROOT)
        case "barrier":
            return lambda: comm.barrier()
    raise NotImplementedError(work.name)
