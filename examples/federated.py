"""Federated averaging on handwritten digits, of which sites have unequal numbers and kinds.

    actorcomm run -n 4 examples/federated.py

Kill a rank while it runs, which `--pause 0.2` leaves time for. The data and the network are those
of digits.py: the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import os
import time

import numpy as np
from digits import accuracy, gradients_and_loss, load_data, make_params

import actorcomm as ac

BATCH_SIZE, RATE = 16, 0.1
STRAY_CHANCE = 0.02


def sites_of(labels, sites):
    """Each sample's site. A digit has a home, later sites are home to more, and a few stray."""
    rng = np.random.default_rng(0)
    homes = (np.sqrt((np.arange(10) + 0.5) / 10) * sites).astype(int)
    strays = rng.random(len(labels)) < STRAY_CHANCE
    return np.where(strays, rng.integers(sites, size=len(labels)), homes[labels.argmax(axis=1)])


def train_alone(images, labels, epochs):
    params, rng = make_params(), np.random.default_rng(0)
    for _ in range(epochs):
        order = rng.permutation(len(labels))
        for batch in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            gradients, _ = gradients_and_loss(params, images[batch], labels[batch])
            params = {name: params[name] - RATE * gradients[name] for name in params}
    return params


def describe(round_):
    missing = {"late": round_.late, "lost": round_.lost}
    notes = "".join(f"  {what} {list(ranks)}" for what, ranks in missing.items() if ranks)
    samples = {rank: int(weight) for rank, weight in round_.weights.items()}
    return f"round {round_.index:3}  loss {round_.loss:.3f}  samples {samples}{notes}"


def parse_options():
    parser = argparse.ArgumentParser(description="Federated averaging on uneven data.")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--sites", type=int, default=4, help="rank r has the data of site r")
    parser.add_argument("--fraction", type=float, default=1.0, help="of the sites, in each round")
    parser.add_argument("--deadline", type=float, help="seconds for a site to reply")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds between rounds")
    return parser.parse_args()


def main():
    options = parse_options()
    (all_images, all_labels), test_set = load_data()
    with ac.connect() as comm:
        if comm.size < options.sites and comm.rank == comm.leader and not comm.joined_late:
            print(f"only {comm.size} of {options.sites} sites are here; see -n and --sites")
        # By rank and not by index: a site's data stays with it, whoever else is there.
        is_own = sites_of(all_labels, options.sites) == comm.rank
        images, labels, params = all_images[is_own], all_labels[is_own], make_params()
        print(f"process {os.getpid()} has the digits {labels.sum(axis=0).astype(int)}", flush=True)
        trainer = ac.FederatedAveraging(
            comm,
            params,
            ac.optim.SGD(lr=RATE),
            batch_size=BATCH_SIZE,
            fraction=options.fraction,
            deadline=options.deadline,
            outer_optimizer=ac.optim.SGD(lr=1.0, momentum=0.9),
        )
        for round_ in trainer.rounds(len(labels), max_rounds=options.rounds):
            for indices in round_:
                round_.add(*gradients_and_loss(params, images[indices], labels[indices]))
            if comm.rank == comm.leader:
                print(f"{describe(round_)}  accuracy {accuracy(params, *test_set):.1%}", flush=True)
            time.sleep(options.pause)
    together = accuracy(params, *test_set)
    alone = accuracy(train_alone(images, labels, options.rounds * bool(len(labels))), *test_set)
    print(f"test accuracy {together:.1%}, against {alone:.1%} from this site's data alone")


if __name__ == "__main__":
    main()
