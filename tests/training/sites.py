"""Three sites with uneven data, their training loop, and a serial simulation of it."""

import copy
import itertools
import math

import numpy as np

import actorcomm as ac
from actorcomm.testing import sleep
from tests.training import problem

SITES = [np.arange(0, 5), np.arange(5, 18), np.arange(18, 50)]
BATCH, ROUNDS = 4, 8
INNER = {
    "plain": ("SGD", {"lr": 0.05}),
    "momentum": ("SGD", {"lr": 0.02, "momentum": 0.9}),
    "adam": ("Adam", {"lr": 0.02}),
}
DILOCO = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def make(comm, method, inner="plain", outer=None, place=np.array, **options):
    """Only the first member's weights count."""
    start = problem.make_params(seed=comm.rank + comm.joined_late)
    params, (rule, settings) = {name: place(each) for name, each in start.items()}, INNER[inner]
    options = {"batch_size": BATCH, "shuffle": False, "extra": {"history": []}} | options
    options |= {"local_steps": 3} if method == "LocalSGD" else {}
    optimizer, outer = getattr(ac.optim, rule)(**settings), outer and ac.optim.SGD(**outer)
    return params, getattr(ac, method)(comm, params, optimizer, outer_optimizer=outer, **options)


def train(comm, method, rounds=ROUNDS, hook=lambda comm, round_: sleep(0.02), **options):
    """`hook` runs inside each batch."""
    (params, trainer), own = make(comm, method, **options), SITES[comm.rank]
    history = trainer.extra["history"]
    for round_ in trainer.rounds(len(own), max_rounds=rounds):
        for indices in round_:
            hook(comm, round_)
            round_.add(*problem.gradients_and_loss(params, own[indices]))
        history.append(record(round_))
    return params, history


def record(round_):
    names = ("index", "sampled", "contributors", "weights", "late", "lost", "skipped")
    return {name: getattr(round_, name) for name in names} | {"loss": repr(round_.loss)}


def agreed(values):
    (params, history), *others = values.values()
    for their_params, their_history in others:
        assert their_history == history
        assert all(their_params[name].tobytes() == params[name].tobytes() for name in params)
    assert [each["index"] for each in history] == list(range(len(history)))
    return params, history


def descend(params, gradients, state, rule, settings):
    """The textbook's formulas, which share no code with the package."""
    count = state["count"] = state.get("count", 0) + 1
    for name, gradient in gradients.items():
        if rule == "Adam":
            mean = state["m", name] = 0.9 * state.get(("m", name), 0) + 0.1 * gradient
            square = state["v", name] = 0.999 * state.get(("v", name), 0) + 0.001 * gradient**2
            step = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        else:
            momentum = settings.get("momentum", 0)
            step = state[name] = momentum * state.get(name, 0) + gradient
            step = gradient + momentum * step if settings.get("nesterov") else step
        params[name] = params[name] - settings["lr"] * step


def serially(method, history, inner="plain", outer=None, epochs=1, donor=min):
    """The weights and the losses, if each round has had those contributors."""
    common, outer_state, states, losses = problem.make_params(), {}, {0: {}, 1: {}, 2: {}}, []
    for index, ranks in enumerate(each["contributors"] for each in history):
        if method == "LocalSGD":
            peer = states[donor(states)]
            states = {rank: states.get(rank, copy.deepcopy(peer)) for rank in ranks}
        else:
            states = {rank: {} for rank in ranks}
        models, counts, summed_loss = [], [], 0
        for rank in ranks:
            batches = np.split(SITES[rank], range(BATCH, len(SITES[rank]), BATCH))
            if method == "LocalSGD":
                batches = [*itertools.islice(itertools.cycle(batches), 3 * index, 3 * index + 3)]
            models.append(model := dict(common))
            counts.append(sum(map(len, batches * epochs)))
            for batch in batches * epochs:
                gradients, loss = problem.gradients_and_loss(model, batch)
                summed_loss += loss * len(batch)
                descend(model, gradients, states[rank], *INNER[inner])
        losses.append(summed_loss / sum(counts) if ranks else math.nan)
        if ranks:
            mean = {n: np.average([m[n] for m in models], 0, counts) for n in common}
            if outer is None:
                common = mean
            else:
                descend(common, {n: common[n] - mean[n] for n in mean}, outer_state, "SGD", outer)
    return common, losses


def assert_as_serial(params, history, method, **how):
    expected, losses = serially(method, history, **how)
    for name in params:
        np.testing.assert_allclose(params[name], expected[name], rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose([float(each["loss"]) for each in history], losses, rtol=1e-9)
