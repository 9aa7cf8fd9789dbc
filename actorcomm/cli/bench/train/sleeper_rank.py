"""One rank that trains the sleeping model until the benchmark tells it to stop."""

import os
import sys
import time

import actorcomm as ac
from actorcomm.cli.bench.crew import Line
from actorcomm.cli.bench.train import sleeper


def main(step_s: str, last_ranks_slowdown: str, balance: str, address: str) -> None:
    params, optimizer = sleeper.make_params(), ac.optim.SGD(lr=sleeper.LEARNING_RATE)
    batch, balances = sleeper.GLOBAL_BATCH, balance == "True"
    with ac.connect() as comm:
        line = Line.to_benchmark(address)
        line.send(rank=comm.rank, pid=os.getpid(), at=time.monotonic())
        slowdown = float(last_ranks_slowdown) if comm.rank == sleeper.RANKS - 1 else 1.0
        own_step_s = float(step_s) * slowdown
        trainer = ac.ArrayTrainer(
            comm, params, optimizer, global_batch=batch, shuffle=False, balance=balances
        )
        for number, step in enumerate(trainer.steps(sleeper.SAMPLES, max_steps=sys.maxsize)):
            for indices in step:
                # All get the same mean loss, so it can carry the word to stop at no cost.
                step.add(sleeper.gradients(params, indices, own_step_s), loss=line.has_news())
            commit = {"steps": step.index + 1, "at": time.monotonic()}
            if number == 0:
                line.send(**commit)
            if step.loss:
                break
        line.receive()
        shares = [step.shares.get(rank, 0) for rank in range(sleeper.RANKS)]
        line.send(**commit, shares=shares, audit=sleeper.audit(params, step.index + 1))
        line.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
