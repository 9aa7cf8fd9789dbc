"""One stage of a pipeline whose compute is a sleep: a third forward, and two thirds backward."""

import sys
import time
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.train.bubble import CHUNKS, STAGES
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.connect import connect
from actorcomm.torch.parallel import Mesh, Pipeline

WIDTH, SAMPLES = 64, 16 * CHUNKS


class Sleeper(nn.Linear):  # type: ignore[misc]
    chunk_s = 0.0

    def forward(self, x: Any) -> Any:
        time.sleep(self.chunk_s / 3)
        y = super().forward(x)
        y.register_hook(lambda _: time.sleep(self.chunk_s * 2 / 3))
        return y


def take_step(comm: Communicator, mesh: Mesh, schedule: str, chunk_s: float) -> dict[str, float]:
    """The gradient is compared with that of the whole model in this process."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(Sleeper(WIDTH, WIDTH) for _ in range(STAGES)))
    own, (x, y) = layers[comm.rank], torch.randn(2, SAMPLES, WIDTH)
    [expected] = torch.autograd.grad(mse_loss(layers(x), y), own.weight)
    own.chunk_s = chunk_s
    pipeline = Pipeline(layers, mesh, mse_loss, chunks=CHUNKS, schedule=schedule)
    comm.barrier().wait()
    began = time.monotonic()
    pipeline(x, y).backward()
    ended = time.monotonic()
    error = float((own.weight.grad - expected).norm() / expected.norm())
    return {"began": began, "ended": ended, "error": error}


def main(chunk_s: str, address: str) -> None:
    with connect() as comm:
        mesh, line = Mesh(comm, pipeline=STAGES), Line.to_benchmark(address)
        for order in line:
            line.send(**take_step(comm, mesh, order["schedule"], float(chunk_s)))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
