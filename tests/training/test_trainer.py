"""Training on real ranks equals torch in one process, whatever dies."""

import itertools
import random
import threading
import time
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actorcomm as ac
from tests.jobs import die, until
from tests.training import problem
from tests.training.problem import N_SAMPLES, RULES, gradients_and_loss, make_params

ACTORS = ["heartbeat", "communicator", "compressor", "optimizer"]


def make_trainer(comm, rule, **options):
    params = make_params(seed=comm.rank + 10 * comm.joined_late)
    return params, ac.ArrayTrainer(comm, params, getattr(ac.optim, rule)(**RULES[rule]), **options)


def assert_equal_to_torch(all_params, expected):
    for name, weights in expected.items():
        assert_allclose(all_params[0][name], weights, rtol=1e-9)
        assert all(params[name].tobytes() == all_params[0][name].tobytes() for params in all_params)


# With 3 ranks and batches of 12, an epoch's last step has 2 samples, and so a rank with none.
OPTIONS = [{}, {"micro_batch": 5}, {"clip_norm": 2.0}, {"codec": "topk:fraction=1"}]
OPTIONS += [{"zero_stage": 1, "micro_batch": 2}, {"zero_stage": 2, "clip_norm": 2.0}]


def undisturbed(comm):
    outcomes = []
    for rule, options, weighted in itertools.product(RULES, OPTIONS, (False, True)):
        params, trainer = make_trainer(comm, rule, global_batch=12, shuffle=False, **options)
        history = []
        for step in trainer.steps(N_SAMPLES, epochs=4):
            for indices in step:
                weights = problem.TOKENS[indices] if weighted else None
                weight = weights.sum() if weighted else None
                step.add(*gradients_and_loss(params, indices, weights), weight=weight)
            history.append((step.loss, step.grad_norm))
        outcomes.append((params, history))
    return outcomes


def test_every_option_equals_torch(jobs):
    by_rank = jobs.run(undisturbed, 3).values()
    for (rule, options, weighted), *outcomes in zip(
        itertools.product(RULES, OPTIONS, (False, True)), *by_rank, strict=True
    ):
        batches = problem.unshuffled(12, epochs=4)
        expected, history = problem.train_with_torch(
            rule, batches, weighted, options.get("clip_norm")
        )
        assert_equal_to_torch([params for params, _ in outcomes], expected)
        assert_allclose(outcomes[0][1], history, rtol=1e-9)


async def with_deaths(comm, rule, options):
    """Ranks die inside steps, two in the same one, and training goes on until all are back."""
    deaths = {0: 2, 1: 7, 3: 7}
    params, trainer = make_trainer(comm, rule, global_batch=12, shuffle=False, **options)
    async for step in trainer.steps(N_SAMPLES, max_steps=100_000):
        async for indices in step:
            if deaths.get(comm.rank) == step.index and not comm.joined_late:
                die()
            step.add(*gradients_and_loss(params, indices))
        trainer.extra["steps"] = trainer.extra.get("steps", 0) + 1
        if step.index > 7 and len(step.contributors) == 4:
            return params, step.index + 1, trainer.extra, comm.joined_late
        time.sleep(0.03 * (step.index > 7))
    raise AssertionError


@pytest.mark.parametrize(
    ("rule", "options", "on_failure"),
    [
        ("SGD", {}, "raise"),
        ("AdamW", {"micro_batch": 2}, "shrink"),
        ("SGD", {"codec": "topk:fraction=1"}, "shrink"),
    ],
)
def test_deaths_and_replacements_do_not_change_the_model(jobs, rule, options, on_failure):
    results = jobs.run(with_deaths, 4, rule, options, on_failure=on_failure)
    all_params, steps, extras, late = zip(*results.values(), strict=True)
    assert late == (True, True, False, True)
    assert set(steps) == {steps[0]}
    assert all(extra == {"steps": steps[0]} for extra in extras)
    batches = problem.unshuffled(12, epochs=steps[0])[: steps[0]]
    assert_equal_to_torch(all_params, problem.train_with_torch(rule, batches)[0])


def counting(comm):
    """With this gradient, SGD makes each weight the number of times that its sample was used."""
    counts, sizes = {"n": np.zeros(24)}, []
    trainer = ac.ArrayTrainer(comm, counts, ac.optim.SGD(lr=6), global_batch=6, micro_batch=2)
    for step in trainer.steps(24):
        for indices in step:
            step.add({"n": -np.bincount(indices, minlength=24) / len(indices)}, 0.0)
            sizes.append(len(indices))
            if comm.rank == 1 and step.index == 2:
                die()
    return counts["n"].round(9).tolist(), sizes


def test_each_sample_counts_once_and_micro_batches_move_whole(jobs):
    results = jobs.run(counting, 3, restarts=0)
    assert results == {0: ([1] * 24, [2] * 6), 2: ([1] * 24, [2] * 4)}


def killing_actors(comm):
    """Trains calmly, then under a hail of kills of each actor in turn, and of all."""
    outcomes = []
    for victims in ([], *([name] for name in ACTORS), ACTORS):
        stop, lives = threading.Event(), Counter()

        def hail(victims=victims, stop=stop):
            rng = random.Random(comm.rank)
            while victims and not stop.wait(rng.uniform(0.001, 0.004)):
                comm.tree[rng.choice(victims)].kill()

        def restarted(lives=lives):
            lives.update([slot.cell for slot in comm.tree._slots.values() if slot.cell])
            return {name for name, n in Counter(cell.name for cell in lives).items() if n > 2}

        killer = threading.Thread(target=hail)
        killer.start()
        params, trainer = make_trainer(comm, "AdamW", global_batch=12, codec="topk:k=2")
        for step in trainer.steps(N_SAMPLES, epochs=15):
            for indices in step:
                step.add(*gradients_and_loss(params, indices))
            if step.ends_epoch:
                large = np.full(300_000, step.loss + comm.rank)
                comm.all_reduce(large, "mean", out=large).wait()
                params["b"] += 1e-3 * large[-1]
            seen = restarted()
            if step.index == 60:  # The killer may be held up for longer than all steps take.
                until(lambda victims=victims: restarted() >= set(victims), "the kills")
        stop.set()
        killer.join()
        assert seen == set(victims)
        outcomes.append(b"".join(weights.tobytes() for weights in params.values()))
    return outcomes


def test_killing_any_actor_at_any_moment_changes_no_bit(jobs):
    outcomes = [
        outcome for outcomes in jobs.run(killing_actors, 3).values() for outcome in outcomes
    ]
    assert len(outcomes) == 18
    assert len(set(outcomes)) == 1


def killing_actors_during_recovery(comm):
    def hail():
        rng = random.Random(comm.rank)
        while not time.sleep(0.002):
            comm.tree[rng.choice(ACTORS)].kill()

    threading.Thread(target=hail, daemon=True).start()
    return ac.run(with_deaths(comm, "AdamW", {}))


def test_actors_may_die_while_ranks_do(jobs):
    all_params, steps, _, _ = zip(
        *jobs.run(killing_actors_during_recovery, 4).values(), strict=True
    )
    batches = problem.unshuffled(12, epochs=steps[0])[: steps[0]]
    assert_equal_to_torch(all_params, problem.train_with_torch("AdamW", batches)[0])


def epoch_by_epoch(comm):
    params, trainer = make_trainer(comm, "SGD", global_batch=12, shuffle=False)
    for epoch in itertools.count(1):
        for step in trainer.steps(N_SAMPLES, epochs=epoch):
            for indices in step:
                if step.index == 11 and comm.rank == 0 and not comm.joined_late:
                    die()
                step.add(*gradients_and_loss(params, indices))
            if step.index > 11 and step.ends_epoch and len(step.contributors) == 2:
                return params, epoch
            time.sleep(0.03)
    raise AssertionError


def test_a_replacement_falls_into_step_across_several_calls_of_steps(jobs):
    all_params, epochs = zip(*jobs.run(epoch_by_epoch, 2).values(), strict=True)
    expected, _ = problem.train_with_torch("SGD", problem.unshuffled(12, epochs[0]))
    assert_equal_to_torch(all_params, expected)


class FailsOnce(ac.optim.SGD):
    def update(self, weights, gradient, moments, count):
        super().update(weights, gradient, moments, count)
        if count == 3 and self.is_doomed:
            raise MemoryError


def torn_update(comm):
    params, rule = make_params(), FailsOnce(**RULES["SGD"])
    rule.is_doomed = comm.rank == 0 and not comm.joined_late
    trainer = ac.ArrayTrainer(comm, params, rule, global_batch=12, shuffle=False)
    for step in trainer.steps(N_SAMPLES, max_steps=100_000):
        for indices in step:
            step.add(*gradients_and_loss(params, indices))
        if step.index > 3 and len(step.contributors) == 2:
            return params, step.index + 1
        time.sleep(0.03)
    raise AssertionError


def test_a_torn_update_is_healed_from_a_peer(jobs):
    job = jobs.start(torn_update, 2)
    assert job.exit_code() == 0, job.output
    assert "an update failed half way (MemoryError)" in job.output
    all_params, steps = zip(*job.returned().values(), strict=True)
    assert len(all_params) == 2
    batches = problem.unshuffled(12, epochs=steps[0])[: steps[0]]
    assert_equal_to_torch(all_params, problem.train_with_torch("SGD", batches)[0])


def different_settings(comm):
    _, trainer = make_trainer(comm, "SGD", global_batch=12, seed=comm.rank)
    with pytest.raises(ac.Mismatch, match=r"rank 0 called .*seed=0.* rank 1 called .*seed=1"):
        next(trainer.steps(N_SAMPLES))


def test_ranks_with_different_settings_raise(jobs):
    assert len(jobs.run(different_settings, 2)) == 2
