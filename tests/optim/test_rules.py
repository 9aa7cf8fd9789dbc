import ml_dtypes
import numpy as np
import pytest

import actorcomm as ac

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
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
            rule.update(weights, gradient, moments, count)
            np.testing.assert_allclose(weights, theirs.numpy(), tolerance, tolerance, strict=True)
            rule.lr = optimizer.param_groups[0]["lr"] = rule.lr * 0.9


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ac.optim.SGD(0.5, momentum=0.9, weight_decay=0.5), [0.75, -1.5]),
        (ac.optim.AdamW(0.5, weight_decay=0.5), [0.25, -1]),
    ],
)
def test_narrow_weights_keep_their_type_and_get_wide_moments(rule, expected, dtype):
    weights, moments = np.array([1, -2], dtype), {}
    rule.update(weights, np.array([1e-4, -1e-4], np.float32), moments, 1)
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
    ],
)
def test_bad_settings_are_refused_at_the_start_and_later(name, settings, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        getattr(ac.optim, name)(**settings)
    rule = getattr(ac.optim, name)()
    vars(rule).update(settings)
    with pytest.raises(ac.InvalidArgument, match=complaint):
        rule.check()
