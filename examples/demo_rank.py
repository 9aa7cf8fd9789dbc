"""The training loop of digits.py, with a record of all that each process did, for demo.py."""

import json
import os
import sys
import time
from pathlib import Path

import digits
import numpy as np

import actorcomm as ac

EPOCHS = 30


def main(folder, ranks):
    (images, labels), test_set = digits.load_data()
    params = digits.make_params()

    with ac.connect() as comm, open(folder / f"{os.getpid()}.jsonl", "w", buffering=1) as file:

        def record(**fields):
            print(json.dumps({"rank": comm.rank, "pid": os.getpid(), **fields}), file=file)

        trainer = ac.ArrayTrainer(comm, params, ac.optim.AdamW(lr=3e-3), global_batch=64)
        saw_the_loss = comm.joined_late or ranks == 1
        for number, step in enumerate(trainer.steps(len(labels), epochs=EPOCHS)):
            if comm.joined_late and number == 0:
                print(f"the replacement has its state from a peer, and joins at step {step.index}")
                record(joined_at=step.index)
            for indices in step:
                record(step=step.index, samples=indices.tolist())
                step.add(*digits.gradients_and_loss(params, images[indices], labels[indices]))
            record(step=step.index, epoch=step.epoch, by=step.contributors, at=time.monotonic())
            if step.ends_epoch and ranks > 1 and comm.rank == step.contributors[0]:
                digits.show_progress(step, EPOCHS)
            # This job takes less time than Python does to start, so it dawdles for the newcomer.
            saw_the_loss |= len(step.contributors) < ranks
            if step.epoch >= EPOCHS // 3 and not (saw_the_loss and comm.size == ranks):
                time.sleep(0.05)

        weights = np.concatenate([array.ravel() for array in params.values()])
        accuracy = digits.accuracy(params, *test_set)
        record(weights=weights.tolist(), accuracy=accuracy, n_samples=len(labels))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
