import asyncio
import copy
import threading

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.actors import Worker, call_until_answered
from actorcomm.optim.actor import Export, Import, Optimizer, Register, Update
from actorcomm.optim.learner import RuleLearner

PATIENCE_S = 20


@pytest.fixture
def params():
    return {"a": np.array([1.0]), "b": np.array([2.0])}


@pytest.fixture
def learner(params):
    return RuleLearner(params, ac.optim.SGD(1.0))


@pytest.fixture
async def optimizer(learner):
    worker = Worker("optimizer")
    child = ac.Child("optimizer", Optimizer, kwargs={"models": {}, "worker": worker})
    async with ac.Supervisor([child], max_restarts=9) as top:
        await call_until_answered(top["optimizer"], Register(0, learner))
        yield top["optimizer"]
    worker.stop()


def update(count, scale=1.0, clip_norm=None, model=0):
    gradients = {"a": np.array([3.0]), "b": np.array([4.0])}
    return Update(model, count, gradients, scale, clip_norm)


def listed(params):
    return [weights.item() for weights in params.values()]


class Interrupted(ac.optim.SGD):
    """Calls `interrupt` between the first parameter and the second."""

    def update(self, weights, gradient, moments, count):
        if weights.item() == 2:
            self.interrupt()
        super().update(weights, gradient, moments, count)


async def test_a_repeated_message_takes_effect_once(optimizer, params, learner):
    first = update(1, scale=0.5)
    answers = [
        await call_until_answered(optimizer, m) for m in (first, Register(0, learner), first)
    ]
    first, model, second = answers
    assert (first, model.updates, second, listed(params)) == (2.5, 1, 2.5, [-0.5, 0])
    assert await call_until_answered(optimizer, update(2)) == 5
    assert listed(params) == [-3.5, -4]


@pytest.mark.parametrize("clip_norm", [0.5, 1e6])
async def test_clipping_follows_torch(optimizer, clip_norm):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    gradients = {str(shape): rng.normal(size=shape) for shape in [(), (0,), (300, 301)]}
    params = {name: np.zeros_like(gradient) for name, gradient in gradients.items()}
    theirs = [torch.tensor(weights) for weights in params.values()]
    for weights, gradient in zip(theirs, gradients.values(), strict=True):
        weights.grad = torch.tensor(gradient * 0.25)
    norm = torch.nn.utils.clip_grad_norm_(theirs, clip_norm).item()
    await call_until_answered(optimizer, Register(1, RuleLearner(params, ac.optim.SGD(1.0))))
    message = Update(1, 1, gradients, 0.25, clip_norm)
    assert await call_until_answered(optimizer, message) == pytest.approx(norm, rel=1e-12)
    for ours, weights in zip(params.values(), theirs, strict=True):
        np.testing.assert_allclose(-ours, weights.grad.numpy(), rtol=1e-12)


async def test_a_kill_in_the_middle_of_an_update_changes_nothing(optimizer, params, learner):
    reached, release, rule = threading.Event(), threading.Event(), Interrupted(1.0)
    rule.interrupt = lambda: (reached.set(), release.wait(PATIENCE_S))
    learner.rule = rule
    call = asyncio.create_task(call_until_answered(optimizer, update(1)))
    assert await asyncio.to_thread(reached.wait, PATIENCE_S)
    optimizer.kill()
    assert listed(params) == [-2, 2]
    release.set()
    assert (await call, listed(params)) == (5, [-2, -2])


async def test_a_torn_model_is_refused_from_then_on_and_others_are_not(optimizer, params, learner):
    rule = learner.rule = Interrupted(1.0)
    rule.interrupt = lambda: 1 / 0
    for message in (update(1), update(2), Export(0)):
        with pytest.raises(ac.Refuse, match=r"failed half way \(ZeroDivisionError"):
            await call_until_answered(optimizer, message)
    assert listed(params) == [-2, 2]
    await call_until_answered(optimizer, Register(1, RuleLearner(params, ac.optim.SGD(1.0))))
    assert await call_until_answered(optimizer, update(1, model=1)) == 5


async def test_an_imported_model_goes_on_as_its_donor_does(optimizer, params, learner):
    learner.rule, taker = ac.optim.AdamW(0.1), {"a": np.zeros(1), "b": np.zeros(1)}
    await call_until_answered(optimizer, update(1, scale=-7))
    state = copy.deepcopy(await call_until_answered(optimizer, Export(0)))
    for message in (
        Register(1, RuleLearner(taker, ac.optim.AdamW(7))),
        Import(1, state),
        Import(1, state),
    ):
        await call_until_answered(optimizer, message)
    assert listed(taker) == pytest.approx([1.099, 2.098])
    for message in (update(1, model=1), update(1, model=1), update(2)):
        await call_until_answered(optimizer, message)
    assert listed(taker) == listed(params) != pytest.approx([1.099, 2.098])
