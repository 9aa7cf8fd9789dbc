"""One rank of either side of the contest: our Trainer, or DDP on Gloo."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.train import memory
from actorcomm.cli.bench.train.contest import OURS, RANKS
from actorcomm.cli.bench.train.workloads import Workload, make_optimizer, make_workload, mean_loss
from actorcomm.rank.connect import connect
from actorcomm.torch import Trainer


class Side(NamedTuple):
    take_step: Callable[[], None]
    barrier: Callable[[], object]


@contextlib.contextmanager
def with_trainer(work: Workload, optimizer: Any) -> Iterator[Side]:
    with connect() as comm:
        batch = RANKS * work.samples_per_rank
        trainer = Trainer(comm, work.model, optimizer, global_batch=batch, shuffle=False)
        steps = iter(trainer.steps(work.dataset, max_steps=sys.maxsize))

        def take_step() -> None:
            for inputs, labels in (step := next(steps)):
                step.backward(mean_loss(work.model(inputs), labels))

        yield Side(take_step, lambda: comm.barrier().wait())


@contextlib.contextmanager
def with_ddp(work: Workload, optimizer: Any, store: str) -> Iterator[Side]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["ACTORCOMM_RANK"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    model = torch.nn.parallel.DistributedDataParallel(work.model)
    shares = torch.arange(len(work.dataset)).view(-1, RANKS, work.samples_per_rank)
    own = itertools.cycle(shares[:, rank])

    def take_step() -> None:
        inputs, labels = work.dataset[next(own)]
        optimizer.zero_grad()
        mean_loss(model(inputs), labels).backward()
        optimizer.step()

    yield Side(take_step, dist.barrier)
    dist.destroy_process_group()


def take_turn(side: Side, steps: int) -> dict[str, Any]:
    side.take_step()  # While a side is idle, it loses its caches and may free its buffers.
    if memory.IS_MEASURABLE:
        memory.reset_peak()
    side.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        side.take_step()
    seconds = (time.perf_counter() - began) / steps
    side.barrier()  # Reading the memory must not take a core from a rank that is still timed.
    return {"seconds": seconds, "bytes": memory.peak_bytes() if memory.IS_MEASURABLE else None}


def save_weights(name: str, model: Any, path: str) -> dict[str, Any]:
    weights, first = (
        torch.nn.utils.parameters_to_vector(each.parameters()).detach().numpy()
        for each in (model, make_workload(name).model)
    )
    np.save(path, weights)
    return {"path": path, "moved": float(np.linalg.norm(weights - first)), "node": os.getppid()}


def main(library: str, name: str, optimizer_name: str, threads: str, address: str) -> None:
    torch.set_num_threads(int(threads))
    work = make_workload(name)
    optimizer = make_optimizer(optimizer_name, work.model)
    with (
        with_trainer(work, optimizer)
        if library == OURS
        else with_ddp(work, optimizer, f"{address}.gloo")
    ) as side:
        line = Line.to_benchmark(address)
        for order in line:
            if "steps" in order:
                line.send(**take_turn(side, order["steps"]))
            else:
                line.send(**save_weights(name, work.model, f"{address}.{os.getpid()}.npy"))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
