"""The calls of torch.distributed, which are the same on every backend."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from actorcomm.cli.bench.collectives import ROOT
from actorcomm.cli.bench.libraries.base import Library, Loop, Setting, loop_into, ping_pong
from actorcomm.cli.bench.work import Work


@contextlib.contextmanager
def start_backend(
    backend: str, name: str, setting: Setting, options: object = None
) -> Iterator[Library]:
    torch.set_num_threads(1)  # OpenMP's threads would spin on into another library's turn.
    rank, store = int(os.environ["ACTORCOMM_RANK"]), f"file://{setting.address}.store"
    dist.init_process_group(backend, store, rank=rank, world_size=setting.ranks, pg_options=options)
    yield Library(name, rank, dist.barrier, lambda work, _: _loop(work))
    dist.destroy_process_group()


def _loop(work: Work) -> Loop:
    result, is_root, ranks = work.out, work.seat.rank == ROOT, work.seat.ranks
    x, out = torch.from_numpy(work.x), torch.from_numpy(result)
    match work.name:
        case "all-reduce" if work.in_place:
            return loop_into(result, lambda: dist.all_reduce(x))
        # torch reduces only in place, and Gloo on every rank, so keeping the input takes a copy.
        case "all-reduce":
            return loop_into(result, lambda: dist.all_reduce(out.copy_(x)))
        case "reduce":
            target = out if is_root else torch.from_numpy(np.zeros_like(work.x))
            return loop_into(result, lambda: dist.reduce(target.copy_(x), ROOT))
        case "broadcast":
            buffer = x if is_root else out
            return loop_into(buffer.numpy(), lambda: dist.broadcast(buffer, ROOT))
        case "all-gather":
            return loop_into(result, lambda: dist.all_gather_single(out, x))
        case "all-gather-list":
            entries = list(out.chunk(ranks))
            return loop_into(result, lambda: dist.all_gather(entries, x))
        case "reduce-scatter":
            return loop_into(result, lambda: dist.reduce_scatter_single(out, x))
        case "all-to-all":
            return loop_into(result, lambda: dist.all_to_all_single(out, x))
        case "gather":
            rows = list(out.chunk(ranks)) if is_root else None
            return loop_into(result, lambda: dist.gather(x, rows, ROOT))
        case "scatter":
            parts = list(x.chunk(ranks)) if is_root else None
            return loop_into(result, lambda: dist.scatter(out, parts, ROOT))
        case "barrier":
            return loop_into(result, lambda: dist.barrier())
        case "send-recv":
            call = ping_pong(
                work.seat, lambda to: dist.send(x, to), lambda source: dist.recv(out, source)
            )
            return loop_into(result, call)
    raise NotImplementedError(work.name)
