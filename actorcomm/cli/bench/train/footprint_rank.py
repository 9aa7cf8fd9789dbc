"""One rank that builds a large model, trains it for a few steps, and tells its memory's peaks."""

import sys
from typing import Any

import torch

from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.train import footprint, memory
from actorcomm.cli.bench.train.gpt import GPT
from actorcomm.cli.bench.train.workloads import OPTIMIZERS, mean_loss, on_noise
from actorcomm.rank.connect import connect
from actorcomm.torch import Trainer

CONTEXT = 8


def measure(zero_stage: int, replicas: int) -> dict[str, Any]:
    torch.manual_seed(0)
    OPTIMIZERS["adam"]([torch.zeros(1)])  # The first optimizer imports much more of torch.
    baseline, losses = memory.held_bytes(), []
    memory.reset_peak()
    with connect() as comm:
        with torch.device("meta"):
            model = GPT(CONTEXT, footprint.WIDTH, footprint.LAYERS)
        optimizer = OPTIMIZERS["adam"](model.parameters())
        options: dict[str, Any] = {"zero_stage": zero_stage, "replicas": replicas, "threads": 1}
        trainer = Trainer(comm, model, optimizer, global_batch=footprint.RANKS, **options)
        for step in trainer.steps(on_noise(model, 1).dataset, max_steps=footprint.STEPS):
            if step.index == 0:
                start = memory.peak_bytes()
                memory.reset_peak()
            for inputs, labels in step:
                step.backward(mean_loss(model(inputs), labels))
            losses.append(step.loss)
        steps = memory.peak_bytes()
        comm.barrier().wait()  # A rank that left would raise the others' part of shared pages.
    return {
        "parameters": sum(each.numel() for each in model.parameters()),
        "start_bytes": start - baseline,
        "steps_bytes": steps - baseline,
        "losses": losses,
    }


def main(zero_stage: str, replicas: str, address: str) -> None:
    line = Line.to_benchmark(address)
    for _ in line:
        line.send(**measure(int(zero_stage), int(replicas)))
    line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
