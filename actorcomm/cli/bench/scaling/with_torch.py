"""The models of `bench train`, for any number of ranks."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.cli.bench.scaling.training import Training
from actorcomm.cli.bench.train.contest import CONTESTS
from actorcomm.cli.bench.train.workloads import OPTIMIZERS, make_workload, mean_loss
from actorcomm.torch import Trainer


def computing(comm: ac.Communicator, name: str) -> Training:
    torch.set_num_threads(1)
    model, samples, share = make_workload(name)
    batch, make_optimizer = comm.size * share, OPTIMIZERS[CONTESTS[name].optimizer]
    # Samples repeat to fill an epoch's last step.
    dataset = TensorDataset(
        *samples[torch.arange(math.ceil(len(samples) / batch) * batch) % len(samples)]
    )
    optimizer = make_optimizer(model.parameters())
    trainer = Trainer(comm, model, optimizer, global_batch=batch, shuffle=False)
    steps = iter(trainer.steps(dataset, max_steps=sys.maxsize))

    def take_step() -> None:
        for inputs, labels in (step := next(steps)):
            step.backward(mean_loss(model(inputs), labels))

    def error(steps_taken: int) -> float:
        alone = make_workload(name).model
        first, plain = _flatten(alone), make_optimizer(alone.parameters())
        for indices in torch.arange(steps_taken * batch).view(-1, batch) % len(dataset):
            plain.zero_grad()
            for inputs, labels in map(dataset.__getitem__, indices.split(share)):
                (mean_loss(alone(inputs), labels) / comm.size).backward()
            plain.step()
        last = _flatten(alone)
        return float(np.linalg.norm(_flatten(model) - last) / np.linalg.norm(last - first))

    return Training(trainer, take_step, lambda: _flatten(model), error)


def _flatten(model: Any) -> Any:
    return torch.cat([each.detach().flatten() for each in model.parameters()]).numpy()
