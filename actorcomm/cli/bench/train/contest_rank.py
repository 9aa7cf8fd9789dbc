"""One rank of either side of the contest: our Trainer, or torch's own on Gloo or on our backend."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.train import memory
from actorcomm.cli.bench.train.contest import CONTESTS, OURS, RANKS
from actorcomm.cli.bench.train.workloads import OPTIMIZERS, Workload, make_workload, mean_loss
from actorcomm.rank.connect import connect
from actorcomm.torch import Trainer
from actorcomm.torch.distributed.group import NAME


class Side(NamedTuple):
    take_step: Callable[[], None]
    barrier: Callable[[], object]
    whole_state: Callable[[], Mapping[str, Any]]


@contextlib.contextmanager
def with_trainer(work: Workload, optimizer_name: str, zero_stage: int) -> Iterator[Side]:
    optimizer = OPTIMIZERS[optimizer_name](work.model.parameters())
    with connect() as comm:
        trainer = Trainer(
            comm,
            work.model,
            optimizer,
            global_batch=RANKS * work.samples_per_rank,
            shuffle=False,
            zero_stage=zero_stage,
            replicas=1,
        )
        steps = iter(trainer.steps(work.dataset, max_steps=sys.maxsize))

        def take_step() -> None:
            for inputs, labels in (step := next(steps)):
                step.backward(mean_loss(work.model(inputs), labels))

        yield Side(take_step, lambda: comm.barrier().wait(), trainer.model_state)


@contextlib.contextmanager
def with_torch(
    backend: str, work: Workload, optimizer_name: str, zero_stage: int, store: str
) -> Iterator[Side]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["ACTORCOMM_RANK"])
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)
    model, optimizer = _distribute(work.model, OPTIMIZERS[optimizer_name], zero_stage)
    shares = torch.arange(len(work.dataset)).view(-1, RANKS, work.samples_per_rank)
    own = itertools.cycle(shares[:, rank])

    def take_step() -> None:
        inputs, labels = work.dataset[next(own)]
        optimizer.zero_grad()
        mean_loss(model(inputs), labels).backward()
        optimizer.step()

    def whole_state() -> dict[str, Any]:
        state = work.model.state_dict()
        return {key: each.full_tensor() if zero_stage == 3 else each for key, each in state.items()}

    yield Side(take_step, dist.barrier, whole_state)
    dist.destroy_process_group()


def _distribute(model: Any, make_optimizer: Any, zero_stage: int) -> tuple[Any, Any]:
    """Each rival is imported only where it runs, or it would count in the others' memory."""
    if zero_stage == 3:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (RANKS,))
        for layer in (*model.blocks, model):
            fully_shard(layer, mesh=mesh)
        return model, make_optimizer(model.parameters())
    model = torch.nn.parallel.DistributedDataParallel(model)
    if zero_stage == 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        kind, settings = make_optimizer.func, make_optimizer.keywords
        return model, ZeroRedundancyOptimizer(
            model.parameters(), kind, parameters_as_bucket_view=True, **settings
        )
    return model, make_optimizer(model.parameters())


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


def save_weights(name: str, state: Mapping[str, Any], path: str) -> dict[str, Any]:
    untrained = dict(make_workload(name).model.named_parameters())
    weights, first = (
        torch.cat([each[key].detach().flatten() for key in untrained]).numpy()
        for each in (state, untrained)
    )
    np.save(path, weights)
    return {"path": path, "moved": float(np.linalg.norm(weights - first)), "node": os.getppid()}


def main(library: str, part: str, optimizer: str, threads: str, address: str) -> None:
    torch.set_num_threads(int(threads))
    name, zero_stage = CONTESTS[part].model, CONTESTS[part].zero_stage
    work, backend = make_workload(name), NAME if library == OURS else "gloo"
    with (
        with_trainer(work, optimizer, zero_stage)
        if library == OURS and not CONTESTS[part].is_backend
        else with_torch(backend, work, optimizer, zero_stage, f"{address}.store")
    ) as side:
        line = Line.to_benchmark(address)
        for order in line:
            if "steps" in order:
                line.send(**take_turn(side, order["steps"]))
            else:
                line.send(**save_weights(name, side.whole_state(), f"{address}.{os.getpid()}.npy"))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
