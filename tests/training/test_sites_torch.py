"""LocalSGD and FederatedAveraging on torch modules, against torch in one process."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import FederatedAveraging, LocalSGD
from tests.jobs import die
from tests.training import problem

X, Y = torch.tensor(problem.INPUTS), torch.tensor(problem.TARGETS)
SITES = [torch.arange(0, 8), torch.arange(8, 20), torch.arange(20, 50)]
DILOCO = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def make_model(seed=0, norm=False):
    middle = nn.BatchNorm1d(4) if norm else nn.Tanh()
    model = nn.Sequential(nn.Linear(5, 4, bias=False), middle, nn.Linear(4, 3)).double()
    generator = torch.Generator().manual_seed(seed)
    for each in model.parameters():
        nn.init.normal_(each, generator=generator)
    return model


def loss_of(model, indices):
    return nn.functional.mse_loss(model(X[indices]), Y[indices])


def take_step(model, optimizer, indices):
    optimizer.zero_grad()
    loss_of(model, indices).backward()
    optimizer.step()


def run_rounds(comm, trainer, model, rounds, hook=lambda round_: None):
    history = trainer.extra.setdefault("history", [])
    for round_ in trainer.rounds(TensorDataset(SITES[comm.rank]), max_rounds=rounds):
        for (indices,) in round_:
            round_.backward(loss_of(model, indices))
            hook(round_)
        history.append(round_.contributors)
    return {name: each.numpy() for name, each in model.state_dict().items()}, history


def batches_of(rank, start, stop):
    return itertools.islice(itertools.cycle(SITES[rank].split(4)), start, stop)


def average(models, weights):
    """Of their whole states, with the greatest of each integer."""
    states, shares = [each.state_dict() for each in models], torch.tensor(weights) * 1.0
    stacks = {name: torch.stack([state[name] for state in states], -1) for name in states[0]}
    return {
        name: each @ shares.double() / shares.sum() if each.is_floating_point() else each.amax(-1)
        for name, each in stacks.items()
    }


def agreed(values):
    first, *others = values.values()
    for each in others:
        np.testing.assert_equal(each, first)
    return first


def assert_close(state, expected):
    tensors = {name: torch.from_numpy(each) for name, each in state.items()}
    torch.testing.assert_close(tensors, dict(expected.state_dict()), rtol=1e-9, atol=1e-11)


def test_one_local_step_of_sgd_is_a_step_on_all_the_batches():
    def run(comm):
        model = make_model(comm.rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        trainer = LocalSGD(comm, model, optimizer, batch_size=4, local_steps=1, shuffle=False)
        return run_rounds(comm, trainer, model, 20)

    (state, _), expected = agreed(simulate(run, 3).values), make_model()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.05)
    for batches in zip(*(batches_of(rank, 0, 20) for rank in range(3)), strict=True):
        take_step(expected, optimizer, torch.cat(batches))
    assert_close(state, expected)


def test_full_batches_are_a_step_on_the_pooled_data():
    def run(comm):
        model = make_model(comm.rank)
        trainer = FederatedAveraging(comm, model, ac.optim.SGD(lr=0.05), batch_size=50)
        return run_rounds(comm, trainer, model, 5)

    (state, _), expected = agreed(simulate(run, 3).values), make_model()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.05)
    for _ in range(5):
        take_step(expected, optimizer, torch.arange(50))
    assert_close(state, expected)


def equip(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def clone(site):
    fresh = equip(make_model(norm=True))
    for new, old in zip(fresh, site, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    return fresh


def diloco(comm, model, optimizer, scheduler, kill, pause):
    """Rank 0 dies in round 1."""

    def hook(round_):
        if (comm.rank, round_.index, comm.joined_late) == (0, 1, False):
            kill()
        pause()

    how = {"outer_optimizer": ac.optim.SGD(**DILOCO), "scheduler": scheduler, "shuffle": False}
    trainer = LocalSGD(comm, model, optimizer, batch_size=4, local_steps=3, **how)
    return run_rounds(comm, trainer, model, 5, hook)


def diloco_in_series(history):
    outer = torch.optim.SGD((common := make_model(norm=True)).parameters(), **DILOCO)
    sites = {0: equip(make_model(norm=True))}
    for index, ranks in enumerate(history):
        sites, weights = {r: sites.get(r) or clone(sites[min(sites)]) for r in ranks}, []
        for rank, (local, inner, scheduler) in sites.items():
            local.load_state_dict(common.state_dict())
            batches = [*batches_of(rank, 3 * index, 3 * index + 3)]
            weights.append(sum(map(len, batches)))
            for batch in batches:
                take_step(local, inner, batch)
                scheduler.step()
        mean = average([site[0] for site in sites.values()], weights)
        for name, each in common.named_parameters():
            each.grad = each.detach() - mean.pop(name)
        outer.step()
        common.load_state_dict(mean, strict=False)
    return common


def diloco_with_our_optimizer(comm):
    model, rule = make_model(comm.rank, norm=True), ac.optim.AdamW()
    return diloco(comm, model, rule, lambda count: 0.02 * 0.95**count, die, lambda: None)


def test_diloco_is_as_in_series_on_real_ranks_of_which_one_is_killed(jobs):
    state, history = agreed(jobs.run(diloco_with_our_optimizer, 3, restarts=0))
    assert history == [(0, 1, 2)] + [(1, 2)] * 4
    assert_close(state, diloco_in_series(history))


def test_a_replacement_gets_the_outer_momentum_and_a_peers_optimizer_and_schedule():
    def run(comm):
        site = equip(make_model(comm.rank + comm.joined_late, norm=True))
        return diloco(comm, *site, lambda: inject(Kill(0)), lambda: sleep(0.05))

    state, history = agreed(simulate(run, 3).values)
    assert (history[1], history[-1]) == ((1, 2), (0, 1, 2))
    assert_close(state, diloco_in_series(history))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_stuck_client_hands_over_neither_its_own_weights_nor_its_own_buffers(kind):
    def run(comm):
        def hook(round_):
            if round_.index == 1 and not comm.joined_late:
                if comm.rank == 1:
                    inject(Kill(1))
                sleep(2.5)

        model = make_model(comm.rank + comm.joined_late, norm=True)
        optimizer, how = kind(model.parameters(), lr=0.02), {"shuffle": False, "deadline": 1}
        trainer = FederatedAveraging(comm, model, optimizer, batch_size=4, **how)
        return run_rounds(comm, trainer, model, 5, hook)

    (state, history), expected = agreed(simulate(run, 2).values), make_model(norm=True)
    assert history == [(0, 1), (), (1,), (0, 1), (0, 1)]
    for ranks in filter(None, history):
        models = [copy.deepcopy(expected) for _ in ranks]
        for rank, local in zip(ranks, models, strict=True):
            inner = kind(local.parameters(), lr=0.02)
            for batch in SITES[rank].split(4):
                take_step(local, inner, batch)
        expected.load_state_dict(average(models, [len(SITES[rank]) for rank in ranks]))
    assert_close(state, expected)


def test_float_buffers_are_averaged_and_integers_are_not():
    def run(comm):
        model = nn.Linear(1, 1)
        model.register_buffer("mean", torch.zeros(()))
        model.register_buffer("half_mean", torch.zeros(2, dtype=torch.bfloat16))
        model.register_buffer("count", torch.tensor(0))
        model.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        trainer = FederatedAveraging(comm, model, ac.optim.SGD(), batch_size=3)
        samples, mean, count = [(1, 1, 10), (3, 5, 21), (0, torch.nan, 99)][comm.rank]
        for round_ in trainer.rounds([torch.ones(1)] * samples, max_rounds=1):
            for buffer, value in zip(model.buffers(), (mean, mean, count), strict=False):
                buffer.fill_(value)
            for batch in round_:
                round_.backward(model(batch).mean())
        return dict(model.named_buffers())

    expected = {
        "mean": torch.tensor(4.0),
        "half_mean": torch.full((2,), 4, dtype=torch.bfloat16),
        "count": torch.tensor(21),
        "mask": torch.tensor([0.1, -torch.inf]),
    }
    torch.testing.assert_close([*simulate(run, 3).values.values()], [expected] * 3, rtol=0, atol=0)


def test_a_stream_goes_on_over_rounds_and_a_thawed_parameter_joins_the_average():
    def run(comm):
        model, seen = make_model(), []
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = LocalSGD(comm, model, optimizer, batch_size=2, local_steps=2)
        for round_ in trainer.rounds(dict.fromkeys(range(5 + comm.rank)).keys(), max_rounds=2):
            for indices in round_:
                seen.append(indices.tolist())
                round_.backward(loss_of(model, indices))
            assert model[0].weight.equal(make_model()[0].weight) == (round_.index == 0)
            model[0].requires_grad_(True)
        return seen, model[0].weight.tolist()

    (seen, weights), (_, others) = simulate(run, 2).values.values()
    assert seen == [[0, 1], [2, 3], [4], [0, 1]]
    assert weights == others


def test_each_kind_of_model_is_sent_to_its_own_class():
    def run(comm):
        sizes = {"batch_size": 1, "local_steps": 1}
        with pytest.raises(ac.InvalidArgument, match=r"from actorcomm\.torch import LocalSGD"):
            ac.LocalSGD(comm, make_model(), ac.optim.SGD(), **sizes)
        with pytest.raises(ac.InvalidArgument, match=r"use actorcomm\.LocalSGD"):
            LocalSGD(comm, problem.make_params(), ac.optim.SGD(), **sizes)

    simulate(run, 1)
