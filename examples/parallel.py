"""Trains a small GPT that is split over two ranks. Each further two are a data-parallel replica.

actorcomm run -n 2 examples/parallel.py --split pipeline
actorcomm run -n 4 examples/parallel.py --split tensor
actorcomm run -n 4 examples/parallel.py --split expert
"""

import argparse
import math
from functools import partial
from pathlib import Path

import corpus
import torch
from gpt import as_windows
from gpt_model import VOCABULARY, Block
from torch import nn

import actorcomm as ac
from actorcomm.torch import Trainer, parallel

CONTEXT, WIDTH, HEADS, BLOCKS, EXPERTS = 32, 64, 4, 2, 4
REPORT_EVERY = 50


def cross_entropy(scores, following):
    return nn.functional.cross_entropy(scores.flatten(0, 1), following.flatten())


def by_pipeline(model, mesh):
    """Each rank keeps some layers, and a batch passes through the ranks in chunks."""
    pipeline = parallel.Pipeline(model, mesh, cross_entropy, chunks=4)
    return pipeline, pipeline  # Given the labels too, it returns the loss.


def by_tensor(model, mesh):
    """Each rank keeps some heads of every block, and a part of its hidden layer."""
    heads = partial(
        parallel.split_heads,
        heads=HEADS,
        columns={"to_heads.1": 3},
        row="from_heads",
        counts=["heads"],
    )
    for block in model[1 : 1 + BLOCKS]:
        heads(block, mesh)
    plan = {"*.mlp.1": parallel.ColumnLinear, "*.mlp.3": parallel.RowLinear}
    parallel.split_layers(model, mesh, plan)
    return model, lambda tokens, following: cross_entropy(model(tokens), following)


def by_expert(model, mesh):
    """Experts take the place of each block's hidden layer, and each rank keeps some of them."""

    def expert():
        return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    mixtures = [parallel.MixtureOfExperts(WIDTH, [expert] * EXPERTS, mesh) for _ in range(BLOCKS)]
    for block, mixture in zip(model[1:], mixtures, strict=False):
        block.mlp = nn.Sequential(nn.LayerNorm(WIDTH), mixture)

    def loss(tokens, following):
        error = cross_entropy(model(tokens), following)
        return error + 0.01 * sum(mixture.balance_loss for mixture in mixtures)

    return model, loss


SPLITS = {"pipeline": by_pipeline, "tensor": by_tensor, "expert": by_expert}


def train(comm, options):
    """Returns the test loss."""
    data, test = (as_windows(part, CONTEXT) for part in corpus.read_paragraphs(options.text))
    ways = options.ways or (2 if comm.size > 1 or comm.joined_late else 1)
    mesh = parallel.Mesh(comm, **{options.split: ways})
    torch.manual_seed(0)  # All ranks cut their parts from the same model.
    whole = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        *(Block(WIDTH, HEADS) for _ in range(BLOCKS)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    )
    model, loss = SPLITS[options.split](whole, mesh)
    optimizer = torch.optim.AdamW(model.to(comm.device).parameters(), lr=5e-3)
    trainer = Trainer(comm, model, optimizer, global_batch=32, clip_norm=1.0, mesh=mesh)

    for step in trainer.steps(data, max_steps=options.steps):
        for tokens, following in step:
            step.backward(loss(tokens, following))
        if step.index % REPORT_EVERY == 0 and not step.skipped and comm.rank == comm.leader:
            print(f"step {step.index}  loss {step.loss:.3f}  ranks {comm.size}")

    total = trainer.evaluate(test, lambda x, y: cross_entropy(model(x), y) * len(x))
    return total / len(test) / math.log(2)


def main():
    parser = argparse.ArgumentParser(description="Train a small GPT that is split over ranks.")
    parser.add_argument("--split", choices=SPLITS, default="pipeline")
    parser.add_argument("--ways", type=int, help="ranks in a replica; default: 2, or 1 if alone")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    with ac.connect() as comm:
        bits = train(comm, options)
        if comm.rank == comm.leader:
            print(f"test loss {bits:.3f} bits a byte")


if __name__ == "__main__":
    main()
