"""One rank of `benchmarks.fashion`. It trains the same network with each codec that it is told.

The data is Fashion-MNIST, by Zalando Research (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

import gzip
import itertools
import sys
import time
from pathlib import Path

import numpy as np

import actorcomm as ac
from actorcomm.cli.bench.crew import Line

WIDTHS = (784, 512, 256, 10)
GLOBAL_BATCH, PEAK_RATE, MOMENTUM, RAMP_STEPS = 256, 0.2, 0.5, 30
STEPS_PER_POINT = 10


def load(folder, part):
    """Images as bytes, and labels."""

    def read(kind, header):
        [path] = Path(folder).glob(f"{part}-{kind}-*.gz")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images", 16).reshape(-1, WIDTHS[0]), read("labels", 8)


def standardised(images):
    return (images.astype(np.float32) - 73) / 90  # the training set's mean and deviation


def make_params(seed):
    rng, params = np.random.default_rng(seed), {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(WIDTHS)):
        params[f"w{layer}"] = rng.normal(0, (2 / inputs) ** 0.5, (outputs, inputs)).astype("f")
        params[f"b{layer}"] = np.zeros(outputs, np.float32)
    return params


def forward(params, inputs):
    """Each layer's input, and then the scores."""
    values = [inputs]
    for layer in range(len(WIDTHS) - 1):
        sums = values[-1] @ params[f"w{layer}"].T + params[f"b{layer}"]
        values.append(np.maximum(sums, 0) if layer < len(WIDTHS) - 2 else sums)
    return values


def gradients_and_loss(params, inputs, labels):
    *values, scores = forward(params, inputs)
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    loss = -np.log(chances[np.arange(len(labels)), labels] + 1e-30).mean()
    slope, gradients = (chances - np.eye(WIDTHS[-1], dtype="f")[labels]) / len(labels), {}
    for layer in reversed(range(len(values))):
        gradients[f"w{layer}"], gradients[f"b{layer}"] = slope.T @ values[layer], slope.sum(axis=0)
        if layer:
            slope = slope @ params[f"w{layer}"] * (values[layer] > 0)
    return gradients, loss


def train(comm, data, codec, steps, seed):
    """Returns the seconds and a copy of the weights at each point of the curve."""
    (images, labels), params = data, make_params(seed)
    optimizer = ac.optim.SGD(lr=PEAK_RATE, momentum=MOMENTUM)
    options = {"global_batch": GLOBAL_BATCH, "codec": codec, "seed": seed}
    trainer = ac.ArrayTrainer(comm, params, optimizer, **options)
    points, began = [], None
    for step in trainer.steps(len(labels), max_steps=steps, drop_last=True):
        began = began or time.perf_counter()  # All have the first weights by now.
        done = step.index + 1
        optimizer.lr = PEAK_RATE * min(1, done / RAMP_STEPS) * (1 - step.index / steps)
        for indices in step:
            step.add(*gradients_and_loss(params, standardised(images[indices]), labels[indices]))
        if done % STEPS_PER_POINT == 0 or done == steps:
            is_mine = len(points) % comm.size == comm.index or done == steps
            kept = {name: each.copy() for name, each in params.items()} if is_mine else None
            points.append((done, time.perf_counter() - began, kept))
    return points


def main(folder, address):
    data, (images, labels) = load(folder, "train"), load(folder, "t10k")
    inputs = standardised(images)
    with ac.connect() as comm:
        line = Line.to_benchmark(address)
        for order in line:
            # The ranks share the testing, once the clock has stopped.
            points = [
                (done, seconds, float((forward(kept, inputs)[-1].argmax(axis=1) == labels).mean()))
                for done, seconds, kept in train(comm, data, **order)
                if kept is not None
            ]
            line.send(points=points)
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
