"""Every option equals torch in one process, undisturbed and with kills."""

import time

import pytest

from actorcomm.testing import Kill, inject, simulate, sleep
from tests.jobs import die
from tests.torch.cases import CASES, DATA

STEPS = 20
# These take paths that only real processes have: shared buffers, and threads that run at once.
ON_REAL_RANKS = [
    *("SGD, buckets", "Adam by tokens, accumulation", "Adam by tokens, a lossless codec"),
    *("SGD, reproducible", "reentrant", "fused", "our SGD", "ZeRO 1", "ZeRO 2", "ZeRO 3"),
]


def take(case, model, trainer, step):
    for batch in step:
        step.backward(*case.loss(model, *batch))
    trainer.extra.setdefault("history", []).append((step.loss, step.grad_norm))


@pytest.mark.parametrize("name", CASES)
def test_an_option_equals_torch_while_simulated_ranks_die_inside_collectives(name):
    case, seed = CASES[name], [*CASES].index(name)

    def train(comm):
        model, trainer = case.trainer(comm)
        for step in trainer.steps(DATA, max_steps=STEPS):
            if {0: 6, 2: 12}.get(comm.rank) == step.index and not comm.joined_late:
                inject(Kill(comm.rank, during=3))
            take(case, model, trainer, step)
            sleep(0.06)
        return (trainer.model_state(), trainer.extra["history"]), comm.joined_late

    result = simulate(train, [2, 1], seed=seed, on_failure=("raise", "shrink")[seed % 2])
    outcomes, are_late = zip(*(result.values[rank] for rank in range(3)), strict=True)
    assert are_late == (True, False, True)
    assert len(outcomes[0][1]) == STEPS
    case.check(outcomes)


def all_in_lockstep(comm):
    """After a calm spell, rank 0 dies half way through a backward, with buckets on their way."""
    made = {name: CASES[name].trainer(comm) for name in ON_REAL_RANKS}
    scripts = [trainer.steps(DATA, max_steps=9000) for _, trainer in made.values()]
    outcomes = []
    for steps in zip(*scripts, strict=True):
        index, size = steps[0].index, comm.size
        if (index, comm.rank) == (STEPS, 0):
            made["SGD, buckets"][0].strided.register_hook(lambda _: die())
        for (name, (model, trainer)), step in zip(made.items(), steps, strict=True):
            take(CASES[name], model, trainer, step)
        if index == STEPS - 1 or (index > STEPS and size == 3):
            states = {n: (t.model_state(), [*t.extra["history"]]) for n, (_, t) in made.items()}
            outcomes.append(states)
            if index > STEPS:
                return outcomes
        time.sleep(1.0 * (size < 3))
    raise AssertionError


def test_options_equal_torch_on_real_ranks_before_and_after_a_kill(jobs):
    results = jobs.start(all_in_lockstep, 3).results(timeout=170)
    assert [len(each) for each in results.values()] == [1, 2, 2]
    for name in ON_REAL_RANKS:
        CASES[name].check([results[rank][0][name] for rank in (1, 2)])
        CASES[name].check([outcomes[-1][name] for outcomes in results.values()])
