"""A model with dropout and BatchNorm, on augmented data, has one SHA-256."""

import functools
import hashlib
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer
from tests.jobs import await_mark, die, mark, until

STEPS = 40


class Noisy:
    """It draws from all three global generators."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        noise = torch.randn(1, 4, 4) + np.random.normal() + random.random()
        return index % 3 + noise, index % 3


def train(comm, after_step=lambda step: None, workers=0, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3)
    model = nn.Sequential(nn.Sequential(*layers), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    options = {"micro_batch": 4, "reproducible": True, "clip_norm": 1.0} | options
    trainer = Trainer(comm, model, optimizer, global_batch=24, scheduler=scheduler, **options)
    for step in trainer.steps(Noisy(), max_steps=STEPS, num_workers=workers):
        for x, y in step:
            step.backward(nn.functional.cross_entropy(model(x), y), weight=0.1 + y.sum() / 7)
        trainer.extra["losses"] = [*trainer.extra.get("losses", []), step.loss]
        after_step(step)
    total = trainer.evaluate(Noisy(), lambda x, y: nn.functional.cross_entropy(model(x), y))
    return trainer.model_state(), trainer.extra["losses"], total


def digest(outcome):
    state, *numbers = outcome
    data = b"".join(tensor.numpy().tobytes() for tensor in state.values())
    return hashlib.sha256(data + repr(numbers).encode()).hexdigest()


@functools.cache
def alone():
    with ac.connect() as comm:
        state, losses, _ = outcome = train(comm)
    assert np.mean(losses[-8:]) < 0.9 * np.mean(losses[:8])
    assert state["0.1.num_batches_tracked"] == STEPS
    return outcome


def simulated(ranks, **options):
    def job(comm):
        def after_step(step):
            if not comm.joined_late and step.index == 5 + 6 * comm.rank:
                inject(Kill(comm.rank, during=4))
            sleep(0.05)

        return train(comm, after_step, **options)

    result = simulate(job, ranks, seed=ranks)
    assert len(result.values) == sum("killed" in line for line in result.log) / 2 == ranks
    return [*result.values.values()]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {"recompute": True}), (3, {"bucket_bytes": 100}), (4, {"balance": True}), (5, {})],
)
def test_any_number_of_ranks_gets_the_same_bits_though_all_of_them_die(ranks, options):
    assert {*map(digest, simulated(ranks, **options))} == {digest(alone())}


def test_without_it_a_fixed_micro_batch_gives_the_same_dropout_and_statistics():
    state, losses, _ = simulated(3, reproducible=False)[0]
    del state["0.0.bias"], state["0.1.running_mean"]  # Its gradient is only rounding.
    torch.testing.assert_close(state, {n: alone()[0][n] for n in state}, rtol=1e-3, atol=1e-4)
    assert losses == pytest.approx(alone()[1], rel=1e-4)


def until_all_are_killed(comm, folder):
    def after_step(step):
        if (step.index, comm.rank) == (3, 0):  # at any point of a later step
            threading.Timer(random.SystemRandom().uniform(0, 0.03), die).start()
        if (step.index, comm.rank) == (20, 0):  # A timer may be late.
            time.sleep(1000)
        if step.index >= 25 and comm.size == 2:
            until(lambda: ac.has_checkpoint(folder), "a save in the background")
            mark(f"{comm.rank}.pid", os.getpid())
            time.sleep(1000)
        time.sleep(0.01)

    train(comm, after_step, checkpoint_dir=folder, checkpoint_every=4)


def resumed(comm, folder):
    steps = []
    outcome = train(comm, lambda step: steps.append(step.index), 1, checkpoint_dir=folder)
    return digest(outcome), steps[0]


def test_a_job_that_is_killed_whole_goes_on_at_another_size_with_the_same_bits(jobs, tmp_path):
    folder = str(tmp_path / "checkpoints")
    job = jobs.start(until_all_are_killed, 3, folder, restarts=0)
    for pid in [await_mark(job.folder / f"{rank}.pid") for rank in (1, 2)]:
        os.kill(int(pid), signal.SIGKILL)
    assert job.exit_code() != 0
    [(sha256, first_step)] = set(jobs.run(resumed, 2, folder).values())
    assert sha256 == digest(alone())
    assert 4 <= first_step < STEPS


def test_a_rank_that_would_compute_other_bits_is_refused(monkeypatch):
    here = threading.local()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: getattr(here, "set", "A"))

    def job(comm):
        here.set = "AB"[comm.rank]
        train(comm)

    with pytest.raises(ac.Mismatch, match="instruction set is B here and A on its peer"):
        simulate(job, 2)


@pytest.mark.parametrize("value", [float("nan"), 2.0**19])
def test_a_gradient_that_cannot_be_summed_exactly_skips_its_step_on_all_ranks(value, caplog):
    def job(comm):
        params, skips = {"w": np.zeros(2)}, []
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), global_batch=4, reproducible=True)
        for step in trainer.steps(12):
            for _ in step:
                is_bad = (step.index, comm.rank) == (1, 1)
                step.add({"w": np.array([value if is_bad else 2.0**17, 1])}, 0)
            skips.append(step.skipped)
        return params["w"].tolist(), skips

    assert [*simulate(job, 2).values.values()] == [([-(2.0**18), -2], [False, True, False])] * 2
    assert "step 1 is skipped" in caplog.text
