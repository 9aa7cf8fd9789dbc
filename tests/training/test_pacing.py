"""Balancing and tuning, on a virtual clock."""

import logging

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.telemetry import machine
from actorcomm.testing import Kill, Link, Network, inject, now, simulate, sleep
from actorcomm.training import memory
from actorcomm.training.batches import Dealer
from tests.training import problem


def timed(cost, steps=40, **options):
    """`cost(comm, step, samples)` is a micro-batch's time. Returns each step's shares and time."""

    def job(comm):
        trainer = ac.ArrayTrainer(comm, {"w": np.zeros(1)}, ac.optim.SGD(), **options)
        seen = {}
        for step in trainer.steps(10**5, max_steps=steps):
            began, sizes = now(), []
            for indices in step:
                sleep(cost(comm, step.index, len(indices)))
                step.add({"w": np.ones(1)}, 0)
                sizes.append(len(indices))
            seen[step.index] = step.shares, now() - began, sizes
        return seen

    return job


@pytest.mark.parametrize("micro_batch", [None, 4])
def test_shares_follow_speeds_through_a_change_a_loss_and_a_join(micro_batch):
    def cost(comm, step, samples):
        if (step, comm.rank, comm.joined_late) == (30, 0, False):
            inject(Kill(0))
        return 1e-4 * samples * (3 if comm.rank == (1 if step < 15 else 2) else 1)

    options = {"global_batch": 280, "micro_batch": micro_batch, "balance": True}
    seen = simulate(timed(cost, 60, **options), 4).values[3]
    assert seen[0][0] in ({0: 70, 1: 70, 2: 70, 3: 70}, {0: 72, 1: 72, 2: 68, 3: 68})
    assert seen[14][0] == {0: 84, 1: 28, 2: 84, 3: 84}
    assert seen[29][0] == seen[59][0] == {0: 84, 1: 84, 2: 28, 3: 84}
    assert seen[31][0] == {1: 120, 2: 40, 3: 120}
    assert max(seen[14][2]) <= 70  # No more memory than without balancing.


def test_a_rank_that_is_too_slow_for_any_work_is_tried_again():
    def cost(comm, step, samples):
        return 1e-3 * samples * (3 if comm.rank == 1 and step < 10 else 1)

    seen = simulate(timed(cost, 80, global_batch=8, micro_batch=4, balance=True), 2).values[0]
    assert (seen[9][0], seen[79][0]) == ({0: 8, 1: 0}, {0: 4, 1: 4})


def test_splits_such_as_1_7_24_0_equal_torch_across_a_death(monkeypatch):
    speeds = {0: 1, 1: 7, 2: 24, 3: 0.001}
    monkeypatch.setattr("actorcomm.training.pacing.Pacer.dealer", lambda *_: Dealer(1, 1, speeds))

    def job(comm):
        params, shares = problem.make_params(), []
        rule = ac.optim.SGD(**problem.RULES["SGD"])
        trainer = ac.ArrayTrainer(comm, params, rule, global_batch=32, shuffle=False)
        for step in trainer.steps(problem.N_SAMPLES, epochs=10):
            if (step.index, comm.rank) == (8, 2):
                inject(Kill(2, during=2))
            for indices in step:
                step.add(*problem.gradients_and_loss(params, indices))
            shares.append(step.shares)
        return params, shares[0]

    params, shares = simulate(job, 4, restarts=0).values[3]
    assert shares == {0: 1, 1: 7, 2: 24, 3: 0}
    for name, weights in problem.train_with_torch("SGD", problem.unshuffled(32, 10))[0].items():
        np.testing.assert_allclose(params[name], weights, rtol=1e-9)


@pytest.mark.parametrize(("bytes_per_s", "chosen"), [(1e6, "topk:fraction=0.01"), (1e12, "None")])
def test_a_codec_is_chosen_only_where_it_pays(bytes_per_s, chosen, caplog):
    def job(comm):
        tuning = ac.Tuning(codecs=[None, "topk"], bucket_bytes=[], micro_batch=None, trial_steps=3)
        params = {"w": np.zeros(5000)}
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), global_batch=2, tune=tuning)
        for step in trainer.steps(32):
            for _ in step:
                sleep(0.1)
                step.add({"w": np.linspace(comm.rank, 1, 5000)}, 0)
        return params["w"]

    caplog.set_level(logging.INFO, "actorcomm")
    weights = simulate(job, [1, 1], network=Network(between=Link(1e-5, bytes_per_s))).values[0]
    [decision] = [text for text in caplog.messages if "chose" in text]
    assert f"chose codec={chosen}; a step took" in decision
    # What the codec's trial held back has been sent since.
    assert np.allclose(weights, -16 * np.linspace(0.5, 1, 5000)) == (chosen == "None")


def test_larger_buckets_are_chosen_where_latency_counts(caplog):
    def job(comm):
        params = {name: np.zeros(9000) for name in "abcd"}
        tuning = ac.Tuning(bucket_bytes=[1, 10**6], trial_steps=3)
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(), global_batch=2, tune=tuning)
        for step in trainer.steps(24):
            for _ in step:
                step.add(params, 0)

    caplog.set_level(logging.INFO, "actorcomm")
    simulate(job, [1, 1], network=Network(between=Link(0.01, 1e9)))
    assert "chose bucket_bytes=1000000" in caplog.text


@pytest.mark.parametrize(
    ("memory_of", "time_of", "expected"),
    [
        (lambda size: size / 60, lambda size: 1 + size, [32, 40, 48, 48, 48]),
        (lambda size: size / 20, lambda size: 1 + size, [32, 24, 16, 16, 16]),
        (lambda size: 0.1, lambda size: 1 + size, [32, 40, 48, 54, 60]),
        (lambda size: 0.1, lambda size: size * (1 + (size > 40)), [32, 40, 48, 40, 40]),
    ],
    ids=["to the target", "down to it", "to the bound", "while it is no slower"],
)
def test_the_micro_batch_moves(monkeypatch, memory_of, time_of, expected):
    sizes = []
    monkeypatch.setattr(memory, "utilisation", lambda on_gpu: memory_of(sizes[-1] if sizes else 0))
    monkeypatch.setattr(memory, "release", lambda pool: None)

    def cost(comm, step, samples):
        sizes.append(samples)
        return 1e-4 * time_of(samples)

    tuning = ac.Tuning(micro_batch=(8, 60), every=2, bucket_bytes=[])
    seen = simulate(timed(cost, 11, global_batch=480, tune=tuning), 1).values[0]
    assert [max(seen[step][2]) for step in (2, 4, 6, 8, 10)] == expected


def test_the_gauge_sees_a_cgroups_limit_without_its_cache(tmp_path, monkeypatch):
    assert 0 < memory.utilisation(on_gpu=False) < 1
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    for name, text in {"max": 1000, "current": 1499, "stat": "anon 9\ninactive_file 500"}.items():
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    assert memory.utilisation(on_gpu=False) == 0.999


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [({"release_above": None}, True), ({"release_above": 1e-6}, False), ({"pool_bytes": 9}, False)],
)
def test_pooled_memory_is_capped_and_released(options, is_kept):
    with ac.connect() as comm:
        trainer = ac.ArrayTrainer(
            comm, {"w": np.zeros(1)}, ac.optim.SGD(), global_batch=1, **options
        )
        trainer.model_state()  # The first sync empties the pool.
        comm._engine.pool.empty((1 << 20,), np.dtype(np.uint8))
        next(trainer.steps(1))
        assert bool(comm._engine.pool._idle) == is_kept
