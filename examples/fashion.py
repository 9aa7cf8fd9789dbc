"""Trains a convolutional network on Fashion-MNIST. Run again, it goes on from its last checkpoint.

    python examples/fashion.py
    actorcomm run -n 2 examples/fashion.py

The data is by Zalando Research (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

import argparse
import gzip
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import actorcomm as ac
from actorcomm.torch import Trainer

GLOBAL_BATCH, MICRO_BATCH = 128, 32


class Fashion(torch.utils.data.Dataset):
    def __init__(self, folder, part):
        self.images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
        self.labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 8)
        self.mirrors = part == "train"

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index] / np.float32(255))
        if self.mirrors and torch.rand(()) < 0.5:  # The trainer seeds this, in workers too.
            image = image.flip(-1)
        return image, int(self.labels[index])


def read_idx(path, header_bytes):
    try:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    except (OSError, EOFError) as error:
        sys.exit(
            f"cannot read {path}: {error}. Run `apt-get install dataset-fashion-mnist`, or give "
            "--data a folder with the four files of github.com/zalandoresearch/fashion-mnist."
        )


def make_model():
    def stage(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    return nn.Sequential(stage(1, 16), stage(16, 32), *head)


def main():
    parser = argparse.ArgumentParser(description="Train a convolutional network on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--checkpoints", type=Path, default="build/fashion-checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1, help="that load data, for each rank")
    options = parser.parse_args()
    train, test = Fashion(options.data, "train"), Fashion(options.data, "t10k")

    with ac.connect() as comm:
        torch.manual_seed(0)
        model = make_model().to(comm.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        steps = options.epochs * math.ceil(len(train) / GLOBAL_BATCH)
        trainer = Trainer(
            comm,
            model,
            optimizer,
            global_batch=GLOBAL_BATCH,
            # With a fixed size, BatchNorm and dropout do not depend on the number of ranks.
            micro_batch=MICRO_BATCH,
            # A resumed run takes this function from the script, so --epochs may be raised.
            scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps),
            checkpoint_dir=options.checkpoints,
            checkpoint_every=200,
        )

        for step in trainer.steps(train, epochs=options.epochs, num_workers=options.workers):
            for images, labels in step:
                step.backward(nn.functional.cross_entropy(model(images), labels))
            if (step.index % 100 == 0 or step.ends_epoch) and comm.rank == step.contributors[0]:
                place = f"epoch {step.epoch}  step {step.index}"
                print(f"{place}  loss {step.loss:.3f}  ranks {len(step.contributors)}")

        def count_correct(images, labels):
            return (model(images).argmax(1) == labels).sum()

        correct = trainer.evaluate(test, count_correct, batch_size=250)
        if comm.rank == comm.leader:
            print(f"test accuracy {correct / len(test):.2%}")


if __name__ == "__main__":
    main()
