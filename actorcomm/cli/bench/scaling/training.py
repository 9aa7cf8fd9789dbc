"""What a rank needs of a workload, and the one that needs no torch."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import actorcomm as ac
from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.train import sleeper
from actorcomm.cli.bench.train.disturbances import check_audit


class Training(NamedTuple):
    trainer: Any
    take_step: Callable[[], None]
    weights: Callable[[], Array]
    error: Callable[[int], float]  # beside one process's after so many steps, over their change


def sleeping(comm: ac.Communicator, step_s: float) -> Training:
    params, optimizer = sleeper.make_params(), ac.optim.SGD(lr=sleeper.LEARNING_RATE)
    batch = comm.size * sleeper.GLOBAL_BATCH // sleeper.RANKS
    trainer = ac.ArrayTrainer(comm, params, optimizer, global_batch=batch, shuffle=False)
    steps = iter(trainer.steps(sleeper.SAMPLES, max_steps=sys.maxsize, drop_last=True))

    def take_step() -> None:
        for indices in (step := next(steps)):
            step.add(sleeper.gradients(params, indices, step_s, batch), loss=0.0)

    def error(steps_taken: int) -> float:
        check_audit(audit := sleeper.audit(params, steps_taken, batch))
        return audit["weight_error"]

    return Training(trainer, take_step, lambda: params["weights"], error)
