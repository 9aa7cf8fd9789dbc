"""The models, data and optimizers, which are the same for both sides."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import TensorDataset

from actorcomm.cli.bench.train.gpt import GPT, VOCABULARY

SAMPLES = 2048
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=1e-4),
    "adamw": partial(torch.optim.AdamW, lr=1e-4),
}


class Workload(NamedTuple):
    model: Any
    dataset: Any
    samples_per_rank: int


def make_workload(name: str) -> Workload:
    """It is the same in every process. The data is noise, which takes as long as any other."""
    torch.manual_seed(0)
    if name == "mlp":
        return _mlp()
    return on_noise(GPT(), 16) if name == "gpt" else on_noise(GPT(width=384, layers=6), 4)


def mean_loss(scores: Any, labels: Any) -> Any:
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


def _mlp() -> Workload:
    hidden = nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()
    dataset = TensorDataset(torch.randn(SAMPLES, 784), torch.randint(10, (SAMPLES,)))
    return Workload(nn.Sequential(*hidden, nn.Linear(2048, 10)), dataset, 64)


def on_noise(model: GPT, samples_per_rank: int) -> Workload:
    tokens = torch.randint(VOCABULARY, (SAMPLES, model.context + 1))
    return Workload(model, TensorDataset(tokens[:, :-1], tokens[:, 1:]), samples_per_rank)
