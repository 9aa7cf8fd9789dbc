"""The shape of the user's loop, in a job of one."""

import gc
import weakref

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.training.batches import Dealer


@pytest.fixture
def comm():
    with ac.connect() as comm:
        yield comm


def make_trainer(comm, **options):
    params = {"w": np.zeros(2, np.float32)}
    return params, ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=1), global_batch=4, **options)


def run(steps):
    seen = []
    for step in steps:
        samples = []
        for indices in step:
            samples.append(indices.tolist())
            step.add({"w": np.ones(2)}, 1.0)
        seen.append((step.index, step.epoch, step.ends_epoch, samples))
    return seen


def test_unshuffled_steps_are_consecutive_and_the_last_is_short(comm):
    params, trainer = make_trainer(comm, shuffle=False, micro_batch=3)
    assert run(trainer.steps(6, epochs=2)) == [
        (0, 0, False, [[0, 1, 2], [3]]),
        (1, 0, True, [[4, 5]]),
        (2, 1, False, [[0, 1, 2], [3]]),
        (3, 1, True, [[4, 5]]),
    ]
    assert params["w"].tolist() == [-4, -4]


def test_each_epoch_is_another_permutation_and_the_seed_fixes_it(comm):
    def orders(seed):
        steps = run(make_trainer(comm, seed=seed)[1].steps(20, epochs=2))
        samples = [sample for *_, [batch] in steps for sample in batch]
        return samples[:20], samples[20:]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert orders(0) == (first, second) != orders(1)


def test_limits_count_from_the_start_of_training(comm):
    _, trainer = make_trainer(comm, shuffle=False)
    assert run(trainer.steps(6, max_steps=2, drop_last=True)) == [
        (0, 0, True, [[0, 1, 2, 3]]),
        (1, 1, True, [[0, 1, 2, 3]]),
    ]
    assert [index for index, *_ in run(trainer.steps(6, epochs=9, max_steps=3))] == [2]
    with pytest.warns(UserWarning, match="no steps left after 3 steps"):
        assert run(trainer.steps(6, epochs=1)) == []


def test_the_learning_rate_may_change_between_steps(comm):
    params, trainer = make_trainer(comm)
    for step in trainer.steps(12):
        trainer.optimizer.lr = 10**step.index
        run([step])
    assert params["w"].tolist() == [-111, -111]


def test_going_on_past_an_uncommitted_step_raises_and_it_can_still_be_finished(comm):
    params, trainer = make_trainer(comm)
    steps = trainer.steps(8)
    step = next(steps)
    with pytest.raises(ac.InvalidArgument, match="known once the loop over it has ended"):
        print(step.loss)
    with pytest.raises(ac.InvalidArgument, match="step 0 has not committed"):
        next(steps)
    assert params["w"].tolist() == [0, 0]
    run([step])
    assert [index for index, *_ in run(trainer.steps(8))] == [1]


def test_a_micro_batch_takes_exactly_one_add(comm):
    params, trainer = make_trainer(comm, micro_batch=2)
    step = next(trainer.steps(4))
    next(step)
    step.add({"w": np.ones(2)}, 1.0)
    with pytest.raises(ac.InvalidArgument, match="once for each"):
        step.add({"w": np.ones(2)}, 1.0)
    next(step)
    with pytest.raises(ac.InvalidArgument, match=r"got no step\.add"):
        next(step)
    step.add({"w": np.full(2, 3)}, 2.0)
    assert list(step) == []
    assert (params["w"].tolist(), step.loss) == ([-2, -2], 1.5)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (({"v": np.ones(2)}, 1), r"missing \['w'\], unknown \['v'\]"),
        (({"w": np.ones(3)}, 1), r"shape \(2,\); got float64 \(3,\)"),
        (({"w": np.ones(2) * 1j}, 1), "must be real"),
        (([np.ones(2)], 1), "must be a dict"),
        (({"w": np.ones(2)}, np.ones(2)), "loss must be one number"),
        (({"w": np.ones(2)}, 1, -1), "weight must be"),
    ],
)
def test_a_bad_add_changes_nothing(comm, arguments, text):
    params, trainer = make_trainer(comm)
    for step in trainer.steps(4):
        for _ in step:
            with pytest.raises(ac.InvalidArgument, match=text):
                step.add(*arguments)
            step.add({"w": np.array([1, 2])}, 1.0)
    assert params["w"].tolist() == [-1, -2]


def test_a_step_without_any_weight_is_counted_but_updates_nothing(comm):
    params, trainer = make_trainer(comm)
    for step in trainer.steps(12):
        for _ in step:
            step.add(
                {"w": np.full(2, [1, np.nan, 1][step.index])}, 1.0, weight=int(step.index != 1)
            )
        assert np.isnan(step.loss) == (step.index == 1)
    assert params["w"].tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"params": {"w": np.zeros(2, int)}}, "float32 or float64"),
        ({"params": {"w": [0.0]}}, "got list"),
        ({"params": {}}, "not empty"),
        ({"optimizer": "adam"}, "actorcomm.optim.AdamW"),
        ({"global_batch": 0}, "global_batch must be"),
        ({"micro_batch": 2.5}, "micro_batch must be"),
        ({"codec": "gzip"}, "not a codec"),
        ({"clip_norm": 0}, "above 0"),
    ],
)
def test_bad_settings_are_named(comm, change, text):
    settings = {"params": {"w": np.zeros(2)}, "optimizer": ac.optim.SGD(), "global_batch": 4}
    with pytest.raises(ac.InvalidArgument, match=text):
        ac.ArrayTrainer(comm, **settings | change)


def test_one_array_under_two_names_is_refused(comm):
    tied = np.zeros((2, 2))
    with pytest.raises(ac.InvalidArgument, match="'a' and 'b' share memory"):
        ac.ArrayTrainer(comm, {"a": tied, "b": tied.T}, ac.optim.SGD(), global_batch=4)


@pytest.mark.parametrize("micro_batch", [None, 1, 4, 100])
def test_shares_cover_the_batch_once_through_any_losses(micro_batch):
    rng = np.random.default_rng(0)
    for _ in range(200):
        batch, ranks = range(7, 8 + rng.integers(40)), list(range(rng.integers(1, 10)))
        speeds = {rank: rng.uniform(0.1, 5) for rank in ranks} if rng.integers(2) else {}
        dealer = Dealer(micro_batch, rng.integers(1, 3), speeds)
        shares = dealer.deal(batch, ranks)
        while True:
            samples = [sample for pieces in shares.values() for piece in pieces for sample in piece]
            assert sorted(samples) == list(batch)
            if len(ranks) == 1:
                break
            ranks.pop(rng.integers(len(ranks)))
            before, shares = shares, dealer.redeal(shares, ranks)
            assert all(shares[rank][: len(before[rank])] == before[rank] for rank in ranks)


def test_a_dropped_trainer_frees_its_weights_and_residuals(comm):
    params, trainer = make_trainer(comm, codec="topk")
    run(trainer.steps(8))
    weights = weakref.ref(params["w"])
    residual = weakref.ref(trainer._stepper.feedback.memories["w"].residual)
    del params, trainer
    run(make_trainer(comm)[1].steps(8))
    gc.collect()
    assert weights() is None
    assert residual() is None


def test_an_extra_that_cannot_be_sent_is_found_within_an_epoch(comm):
    _, trainer = make_trainer(comm)
    steps = trainer.steps(4, epochs=2)
    run([next(steps)])
    trainer.extra["seen"] = set()
    with pytest.raises(ac.InvalidArgument, match=r"extra\['seen'\] is a set"):
        next(steps)


def test_an_array_trainer_cannot_shard_the_users_arrays(comm):
    with pytest.raises(ac.InvalidArgument, match="use zero_stage=2"):
        make_trainer(comm, zero_stage=3)
