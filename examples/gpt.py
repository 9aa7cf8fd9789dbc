"""Trains a small GPT on the bytes of a text, and lets it write.

    python examples/gpt.py
    actorcomm run -n 2 examples/gpt.py --text book.txt

The model is a plain torch module, in gpt_model.py.
"""

import argparse
import math
import sys
from pathlib import Path

import corpus
import torch
from gpt_model import GPT
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.torch import Trainer

REPORT_EVERY = 50


def as_windows(paragraphs, context):
    """Each sample is `context` bytes, and the byte that follows each of them."""
    tokens = torch.tensor(list("\n\n".join(paragraphs).encode()))
    if len(tokens) <= context:
        sys.exit(f"the text is too short for samples of {context} bytes; give a longer --text")
    windows = tokens.unfold(0, context + 1, context)
    return TensorDataset(windows[:, :-1], windows[:, 1:])


@torch.no_grad()
def write(model, prompt, length, device):
    tokens = torch.tensor([list(prompt.encode())], device=device)
    for _ in range(length):
        scores = model(tokens[:, -model.context :])[:, -1]
        tokens = torch.cat([tokens, torch.multinomial((scores / 0.7).softmax(-1), 1)], dim=1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description="Train a small GPT on a text.")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=32, help="over all ranks")
    options = parser.parse_args()

    with ac.connect() as comm:
        torch.manual_seed(0)
        model = GPT().to(comm.device)
        train, test = (as_windows(p, model.context) for p in corpus.read_paragraphs(options.text))
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
        trainer = Trainer(comm, model, optimizer, global_batch=options.batch, clip_norm=1.0)

        for step in trainer.steps(train, max_steps=options.steps):
            for tokens, following in step:
                step.backward(cross_entropy(model(tokens).flatten(0, 1), following.flatten()))
            if step.index % REPORT_EVERY == 0 and comm.rank == step.contributors[0]:
                print(f"step {step.index}  loss {step.loss:.3f}  ranks {len(step.contributors)}")

        def measure(tokens, following):
            loss = cross_entropy(model(tokens).flatten(0, 1), following.flatten(), reduction="sum")
            return loss, following.numel()

        loss, count = trainer.evaluate(test, measure)
        if comm.rank == comm.leader:
            print(f"test loss {loss / count / math.log(2):.3f} bits a byte")
            print(write(model, "The ", 200, comm.device))


if __name__ == "__main__":
    main()
