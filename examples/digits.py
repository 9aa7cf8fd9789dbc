"""Trains a small network on scikit-learn's handwritten digits, with numpy or, on a GPU, CuPy.

    python examples/digits.py
    actorcomm run -n 4 examples/digits.py

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np

import actorcomm as ac

TEST_SAMPLES = 360


def load_data(xp=np):
    """(images, one-hot labels) for training, and the same for testing."""
    # Importing scikit-learn would take each rank longer than training does, so read its file.
    if (package := importlib.util.find_spec("sklearn")) is None:
        raise SystemExit("the data comes with scikit-learn; run pip install scikit-learn")
    rows = np.loadtxt(
        Path(package.origin).with_name("datasets") / "data/digits.csv.gz", delimiter=","
    )
    images, digits = rows[:, :-1], rows[:, -1].astype(int)
    images, labels = xp.asarray(images / 16), xp.asarray(np.eye(10)[digits])
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = order[:TEST_SAMPLES], order[TEST_SAMPLES:]
    return (images[train], labels[train]), (images[test], labels[test])


def make_params(xp=np, hidden=128):
    rng = np.random.default_rng(0)
    return {
        "w1": xp.asarray(rng.normal(0, np.sqrt(2 / 64), (64, hidden))),
        "b1": xp.zeros(hidden),
        "w2": xp.asarray(rng.normal(0, np.sqrt(2 / hidden), (hidden, 10))),
        "b2": xp.zeros(10),
    }


def forward(params, images):
    hidden = np.maximum(images @ params["w1"] + params["b1"], 0)
    return hidden, hidden @ params["w2"] + params["b2"]


def gradients_and_loss(params, images, labels):
    """Of the mean cross-entropy. numpy's functions hand CuPy's arrays on to CuPy."""
    hidden, scores = forward(params, images)
    scores -= scores.max(axis=1, keepdims=True)
    log_chances = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    d_scores = (np.exp(log_chances) - labels) / len(labels)
    d_hidden = (d_scores @ params["w2"].T) * (hidden > 0)
    gradients = {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_scores,
        "b2": d_scores.sum(axis=0),
    }
    return gradients, -(log_chances * labels).sum() / len(labels)


def accuracy(params, images, labels):
    return float((forward(params, images)[1].argmax(axis=1) == labels.argmax(axis=1)).mean())


def show_progress(step, epochs):
    done = step.epoch + 1
    bar = ("#" * (30 * done // epochs)).ljust(30, "-")
    text = f"{bar} epoch {done}/{epochs}  loss {step.loss:.4f}  ranks {len(step.contributors)}"
    print(text, end="\n" if done == epochs else "\r", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Train a network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--codec", help="for example topk:fraction=0.1")
    options = parser.parse_args()

    with ac.connect() as comm:
        xp = np if comm.device == "cpu" else importlib.import_module("cupy")
        (images, labels), test_set = load_data(xp)
        params = make_params(xp)
        optimizer = ac.optim.AdamW(lr=3e-3)
        trainer = ac.ArrayTrainer(comm, params, optimizer, global_batch=64, codec=options.codec)
        for step in trainer.steps(len(labels), epochs=options.epochs):
            for indices in step:
                step.add(*gradients_and_loss(params, images[indices], labels[indices]))
            if step.ends_epoch and comm.rank == step.contributors[0]:
                show_progress(step, options.epochs)
        if comm.rank == comm.leader:
            print(f"test accuracy {accuracy(params, *test_set):.1%}")


if __name__ == "__main__":
    main()
