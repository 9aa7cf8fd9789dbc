"""The update rules against torch, and their C loops against their numpy `update`."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays import _native
from actorcomm.arrays.launch import FORMATS
from actorcomm.optim import SGD, Adam, AdamW, AveragedAdam
from tests.arrays.awkward import assert_same_bits, awkward
from tests.arrays.rule_cases import RULES, TYPES, without_kernel

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.3}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.3}),
        ("AdamW", {"lr": 0.1, "betas": (0.0, 0.0), "weight_decay": 0}),
    ],
)
def test_a_rule_follows_torch_while_the_rate_changes(name, settings, dtype, tolerance):
    rng = np.random.default_rng(0)
    for shape in [(), (0,), (3, 4)]:
        weights, moments = rng.normal(size=shape).astype(dtype), {}
        theirs = torch.tensor(weights)
        rule = getattr(ac.optim, name)(**settings)
        optimizer = getattr(torch.optim, name)([theirs], **settings)
        for count in range(1, 13):
            gradient = np.asarray(rng.normal(size=shape) * (count != 3), dtype)
            theirs.grad = torch.tensor(gradient)
            optimizer.step()
            rule._apply(weights, np.asarray(4 * gradient), 0.25, moments, count)
            np.testing.assert_allclose(weights, theirs.numpy(), tolerance, tolerance, strict=True)
            rule.lr = optimizer.param_groups[0]["lr"] = rule.lr * 0.9


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ac.optim.SGD(0.5, momentum=0.9, weight_decay=0.5), [0.75, -1.5]),
        (ac.optim.AdamW(0.5, weight_decay=0.5), [0.25, -1]),
        (ac.optim.Adam(0.5, weight_decay=0.5), [0.5, -1.5]),
        (ac.optim.AveragedAdam(0.5, weight_decay=0.5), [0.25, -1]),
    ],
)
def test_narrow_weights_keep_their_type_and_get_wide_moments(rule, expected, dtype):
    weights, moments = np.array([1, -2], dtype), {}
    rule._apply(weights, np.array([1e-4, -1e-4], np.float32), 1, moments, 1)
    assert (weights.dtype, weights.tolist()) == (dtype, expected)
    assert {moment.dtype.name for moment in moments.values()} == {"float32"}


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("SGD", {"lr": -1}, "lr must be a number, 0 or more"),
        ("SGD", {"lr": "0.1"}, "lr must be a number"),
        ("SGD", {"momentum": -0.1}, "momentum must be"),
        ("SGD", {"weight_decay": None}, "weight_decay must be"),
        ("SGD", {"nesterov": True}, "needs a momentum"),
        ("AdamW", {"lr": float("nan")}, "lr must be"),
        ("AdamW", {"eps": -1}, "eps must be"),
        ("AdamW", {"betas": 0.9}, "betas must be two numbers"),
        ("AdamW", {"betas": (0.9,)}, "betas must be two numbers"),
        ("AdamW", {"betas": (0.9, 1)}, "betas must be two numbers"),
        ("AdamW", {"betas": (-0.1, 0.9)}, "each beta must be"),
        ("Adam", {"weight_decay": -1}, "weight_decay must be"),
        ("AveragedAdam", {"eps": -1}, "eps must be"),
        ("AveragedAdam", {"gamma": 1}, "gamma must be below 1"),
        ("AveragedAdam", {"gamma": -0.5}, "gamma must be a number"),
        ("AveragedAdam", {"warmup": 0.5}, "warmup must be a whole number"),
        ("AveragedAdam", {"block": 0}, "block must be a whole number, 1 or more"),
    ],
)
def test_bad_settings_are_refused_at_the_start_and_later(name, settings, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        getattr(ac.optim, name)(**settings)
    rule = getattr(ac.optim, name)()
    vars(rule).update(settings)
    with pytest.raises(ac.InvalidArgument, match=complaint):
        rule.check()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@np.errstate(all="ignore")
def test_a_c_loop_gives_the_bits_of_the_numpy_update(rule):
    rng, reference = np.random.default_rng(1), without_kernel(rule)
    assert rule._kernel is not None
    assert reference._kernel is None
    for (stored, real), shape in itertools.product(TYPES, [(), (0,), (3, 211)]):
        expected, moments, expected_moments = np.array(awkward(rng, shape, stored)), {}, {}
        dense, memory = expected.copy(), np.stack([expected.T, expected.T], axis=-1)
        strided, between, strided_moments = memory[..., 0].T, memory[..., 1].copy(), {}
        for count in range(1, 6):
            is_awkward = count == 4
            gradient = awkward(rng, shape, real) if is_awkward else rng.normal(size=shape)
            gradient, scale = np.array(gradient, real), np.float64(1 / 3)
            rule._apply(dense, gradient.copy(), scale, moments, count)
            rule._apply(strided, gradient.copy(), scale, strided_moments, count)
            reference._apply(expected, gradient, scale, expected_moments, count)
            for weights, state in [(dense, moments), (strided, strided_moments)]:
                assert_same_bits(weights, expected, (stored, real, count))
                assert state.keys() == expected_moments.keys()
                for name, moment in state.items():
                    assert_same_bits(moment, expected_moments[name], (stored, real, count, name))
        assert_same_bits(memory[..., 1], between)


def trajectory(rule, steps, dtype=np.float64):
    """The weights and their average after each update."""
    rng, weights, moments, history = np.random.default_rng(2), np.ones(5, dtype), {}, []
    for count in range(1, steps + 1):
        rule._apply(weights, rng.normal(size=5).astype(np.float32), 1, moments, count)
        history.append((weights.astype(np.float64), moments["average"].copy()))
    return map(np.array, zip(*history, strict=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_averaged_adam_is_adamw_with_torchs_moving_average_beside_it(dtype, tolerance):
    swa, rng = torch.optim.swa_utils, np.random.default_rng(3)
    model = torch.nn.ParameterList([torch.tensor(rng.normal(size=(3, 4)), dtype=dtype)])
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.3)
    averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
    rule, plain = AveragedAdam(0.1, weight_decay=0.3, gamma=0.9), AdamW(0.1, weight_decay=0.3)
    weights, plain_weights = (model[0].detach().numpy().copy() for _ in range(2))
    moments, plain_moments = {}, {}
    for count in range(1, 21):
        gradient = rng.normal(size=(3, 4)).astype(weights.dtype)
        model[0].grad = torch.tensor(gradient)
        optimizer.step()
        averaged.update_parameters(model)
        rule._apply(weights, gradient.copy(), 1, moments, count)
        plain._apply(plain_weights, gradient, 1, plain_moments, count)
        assert_same_bits(weights, plain_weights)
        for ours, theirs in [(weights, model[0]), (moments["average"], averaged.module[0])]:
            np.testing.assert_allclose(ours, theirs.detach(), tolerance, tolerance, strict=True)


def test_gamma_rises_from_zero_over_the_warmup():
    weights, averages = trajectory(AveragedAdam(0.1, gamma=0.8, warmup=4), 7)
    gammas = np.array([[0.2], [0.4], [0.6], [0.8], [0.8], [0.8]])
    assert_same_bits(averages[0], weights[0])
    np.testing.assert_allclose(averages[1:], gammas * averages[:-1] + (1 - gammas) * weights[1:])


@pytest.mark.parametrize("block", [1, 3])
def test_with_blocks_the_average_is_the_mean_of_the_last_whole_one(block):
    weights, averages = trajectory(AveragedAdam(0.1, block=block), 10)
    for count, average in enumerate(averages, 1):
        end = count - count % block or count
        np.testing.assert_allclose(average, weights[max(end - block, 0) : end].mean(axis=0))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_average_of_narrow_weights_moves_by_less_than_they_can(dtype):
    weights, averages = trajectory(AveragedAdam(0.1), 6, dtype)
    assert averages.dtype == np.float32
    expected = 0.001 * (weights[1:] - averages[:-1])
    np.testing.assert_allclose(np.diff(averages, axis=0), expected, atol=2e-7)
    assert np.abs(expected).max() > 1e-4


@pytest.mark.parametrize("block", [None, 4])
def test_an_average_that_starts_late_starts_at_the_weights(block):
    weights, moments = np.ones(3), {}
    for count in range(1, 6):
        AdamW(0.1)._apply(weights, np.ones(3), 1, moments, count)
    AveragedAdam(0.1, block=block)._apply(weights, np.ones(3), 1, moments, 6)
    assert_same_bits(moments["average"], weights)
    assert not np.shares_memory(moments["average"], weights)


def test_the_presets_have_their_figures_unless_overridden():
    assert AveragedAdam.distributed() == AveragedAdam(
        1e-3, weight_decay=0.01, gamma=0.9999, warmup=1000
    )
    assert AveragedAdam.large_scale(16) == AveragedAdam(
        4e-3, weight_decay=0.0025, gamma=1 - 0.001 / 16, warmup=1160
    )
    assert AveragedAdam.distributed(lr=0.5, warmup=3) == AveragedAdam(0.5, gamma=0.9999, warmup=3)
    assert AveragedAdam.large_scale(4, lr=0.5, eps=1) == dataclasses.replace(
        AveragedAdam.large_scale(4), lr=0.5, eps=1
    )
    for n in (0, 2.5, None):
        with pytest.raises(ac.InvalidArgument, match="n must be a whole number, 1 or more"):
            AveragedAdam.large_scale(n)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_settings_and_moments_are_all_that_a_successor_needs(rule):
    settings = dataclasses.asdict(rule)
    successor = type(rule)(**{k: list(v) if k == "betas" else v for k, v in settings.items()})
    weights, moments = np.ones((2, 3), np.float32), {}
    rule._apply(weights, np.full((2, 3), 0.3, np.float32), 1, moments, 1)
    copy = weights.copy()
    copied = {name: np.asfortranarray(moment, np.float64) for name, moment in moments.items()}
    rule._apply(weights, np.float32([[1, 2, 3], [4, 5, 6]]), 1, moments, 2)
    successor._apply(copy, np.float32([[1, 2, 3], [4, 5, 6]]), 1, copied, 2)
    assert_same_bits(copy, weights)


@pytest.mark.parametrize(
    ("weights", "gradient", "moments", "complaint"),
    [
        (np.ones(3, int), np.ones(3), {}, "must be float16, .* got int64 and float64"),
        (np.ones(3), np.ones(3, complex), {}, "got float64 and complex128"),
        (np.ones((2, 3)), np.ones((3, 2)), {}, r"its weights' shape, \(2, 3\); got \(3, 2\)"),
        (np.ones(3), np.ones(3), {"square": np.ones(2)}, r"'square' has shape \(2,\)"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_and_left_alone(weights, gradient, moments, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        Adam()._apply(weights, gradient, 1, moments, 1)
    assert (weights == 1).all()


def test_the_c_loops_check_sizes_themselves():
    four, three, double = np.ones(4), np.ones(3), FORMATS["float64"]
    for loop, rule in [(_native.sgd, SGD(momentum=0.9)), (_native.adam, AveragedAdam())]:
        for weights, like in [(three, four), (four, three), (four, np.float32(four))]:
            with pytest.raises(ValueError, match="do not fit together"):
                loop(four, weights, double, 1, *rule._kernel_arguments(like, {}, 1))
