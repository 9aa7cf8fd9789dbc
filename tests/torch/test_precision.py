"""Mixed precision and loss scaling, against autocast and GradScaler in one process."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer

torch.manual_seed(0)
X, Y, MODEL = (
    torch.randn(96, 8),
    torch.randn(96, 2),
    nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 2)),
)
POISONED = 4 * 6 + 3  # It lies in step 4, and in the second of three ranks' share.
X[POISONED] = math.inf


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_it_follows_autocast_and_gradscaler_with_inf_on_one_rank(precision, dtype, kind):
    def job(comm):
        model, seen = copy.deepcopy(MODEL), []
        options = {"precision": precision, "loss_scale": ac.LossScale(initial=2.0**14, interval=2)}
        options |= {"shuffle": False, "micro_batch": 2, "clip_norm": 1.0, "extra": {"seen": seen}}
        trainer = Trainer(comm, model, kind(model.parameters(), 0.01), global_batch=6, **options)
        for step in trainer.steps(TensorDataset(X, Y)):
            if (step.index, comm.rank, comm.joined_late) == (6, 0, False):
                inject(Kill(0, during=2))
            for x, y in step:
                output = model(x)
                assert output.dtype is dtype
                step.backward(nn.functional.mse_loss(output, y))
            assert model(X[:1]).dtype is torch.float32
            seen.append((step.loss_scale, step.skipped))
            sleep(0.05)
        return trainer.model_state(), seen

    model, expected = copy.deepcopy(MODEL), []
    optimizer = kind(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 2.0**14, growth_interval=2)
    for xs, ys in zip(X.split(6), Y.split(6), strict=True):
        scale, total = scaler.get_scale(), [0] * 4
        for x, y in zip(xs.split(2), ys.split(2), strict=True):
            with torch.autocast("cpu", dtype):
                loss = nn.functional.mse_loss(model(x), y)
            gradients = torch.autograd.grad(scaler.scale(loss), [*model.parameters()])
            total = [so_far + each / 3 for so_far, each in zip(total, gradients, strict=True)]
        for parameter, gradient in zip(model.parameters(), total, strict=True):
            parameter.grad = gradient
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        expected.append((scale, scaler.get_scale() < scale))
    assert expected[4][1]
    results = simulate(job, 3).values
    assert len(results) == 3
    for state, seen in results.values():
        assert seen == expected
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("codec", ["onebit", "powersgd:rank=1", "topk:k=1"])
def test_an_overflow_leaves_no_trace_in_the_residuals_of_any_bucket(codec):
    """With the step that overflows, it ends where it does without."""

    def job(comm, steps):
        params, scales = {"a": np.zeros((9, 9)), "b": np.zeros((9, 9))}, []
        options = {"codec": codec, "bucket_bytes": 1, "loss_scale": ac.LossScale(initial=1024)}
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), global_batch=2, **options)
        for step, number in zip(trainer.steps(99), steps, strict=False):
            a, b = np.random.default_rng([number, comm.rank]).normal(size=(2, 9, 9))
            b[0, 0] = math.inf if (number, comm.rank) == (3, 1) else b[0, 0]
            for _ in step:
                step.add({"a": step.loss_scale * a, "b": step.loss_scale * b}, 0)
            scales.append(step.loss_scale)
        return np.stack([*params.values()]), scales

    weights, scales = simulate(lambda comm: job(comm, range(6)), 2).values[1]
    assert scales == [1024] * 4 + [512] * 2
    without, _ = simulate(lambda comm: job(comm, [0, 1, 2, 4, 5]), 2).values[0]
    np.testing.assert_allclose(weights, without, rtol=1e-12)


def test_the_scale_stays_within_its_bounds(comm):
    for settings, gradient, expected in [
        (ac.LossScale(initial=2), math.nan, [2, 1, 1]),
        (ac.LossScale(initial=2.0**31, interval=1), 1, [2**31, 2**32, 2**32]),
    ]:
        trainer = ac.ArrayTrainer(
            comm, {"w": np.zeros(1)}, ac.optim.SGD(), global_batch=1, loss_scale=settings
        )
        for step in trainer.steps(3):
            for _ in step:
                step.add({"w": np.full(1, gradient)}, 0)
            assert step.loss_scale == expected[step.index]


@pytest.mark.parametrize("rule", [torch.optim.SGD, ac.optim.SGD])
def test_gradients_of_half_weights_are_summed_in_float32(comm, rule):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    optimizer = rule(lr=1) if rule is ac.optim.SGD else rule(model.parameters(), 1)
    trainer = Trainer(comm, model, optimizer, global_batch=512, micro_batch=1)
    for step in trainer.steps(torch.ones(512, 1).bfloat16()):
        for x in step:
            step.backward(model(x).sum())
    assert model.weight.item() == -1  # In bfloat16 the sum would stall at a half.


def test_a_break_or_an_error_leaves_autocast_off_and_the_users_dice_alone(comm):
    model = copy.deepcopy(MODEL)
    trainer = Trainer(comm, model, ac.optim.SGD(), global_batch=2, precision="bf16")
    step, before = next(trainer.steps(X)), torch.get_rng_state()
    for _ in step:
        assert torch.is_autocast_enabled("cpu")
        break
    assert not torch.is_autocast_enabled("cpu")
    assert torch.equal(torch.get_rng_state(), before)
