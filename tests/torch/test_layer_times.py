"""Times for each layer, against sleeps that are planted on a virtual clock."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.testing import simulate, sleep
from actorcomm.torch import FederatedAveraging, LocalSGD, Trainer

STEPS = 3
DATA = TensorDataset(torch.randn(12, 2, 4, generator=torch.Generator().manual_seed(0)))


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_s, backward_s):
        sleep(forward_s)
        context.save_for_backward(x)
        context.backward_s = backward_s
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors
        sleep(context.backward_s)
        return gradient, None, None


class Slow(nn.Module):
    def forward(self, x, forward_s=0.02, backward_s=0.05):
        return Nap.apply(x, forward_s, backward_s)


class Pair(nn.Module):
    def forward(self, *, x):
        return Nap.apply(x, 0, 0.1), {"same": x, "other": Nap.apply(x, 0, 0.2)}, None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared, self.pair, self.idle = Slow(), Slow(), Pair(), Slow()
        self.blocks = nn.ModuleList(
            nn.Sequential(Slow(), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = Nap.apply(block(x), 1, 1)  # of no layer
        x = self.shared(self.shared(x, 0.01, 0.03), 0.03, 0.07)
        one, more, _ = self.pair(x=x)
        return (one + more["same"] * more["other"]).square().mean()


def make():
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(comm, **options):
    model, optimizer = make()
    trainer = Trainer(comm, model, optimizer, global_batch=4, **options)
    for step in trainer.steps(DATA, max_steps=STEPS):
        for (x,) in step:
            step.backward(model(x))
        trainer.evaluate(DATA, lambda batch: model(batch[0]), batch_size=6)
    return trainer.model_state(), trainer.stats()


def assert_planted(layers, calls):
    def spread(timing):
        return timing.count / calls, timing.min, timing.mean, timing.max

    for name, forward, backward in [
        ("shared", (2, 0.01, 0.02, 0.03), (2, 0.03, 0.05, 0.07)),
        ("pair", (1, 0, 0, 0), (1, 0.3, 0.3, 0.3)),
        ("blocks.1", (1, 0.02, 0.02, 0.02), (1, 0.05, 0.05, 0.05)),
        ("blocks.1.0", (1, 0.02, 0.02, 0.02), (1, 0.05, 0.05, 0.05)),
        *((f"blocks.1.{n}", (1, 0, 0, 0), (1, 0, 0, 0)) for n in (1, 2, 3)),
    ]:
        assert spread(layers[name].forward) == pytest.approx(forward, abs=1e-6), name
        assert spread(layers[name].backward) == pytest.approx(backward, abs=1e-6), name
    assert layers["first"].backward is None
    assert "idle" not in layers


@pytest.fixture(scope="module")
def without_times():
    return simulate(train, 2).values[1]


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"zero_stage": 3, "recompute": True}])
def test_each_layer_gets_its_own_sleeps_and_no_bit_changes(options, without_times):
    state, stats = simulate(lambda comm: train(comm, time_layers=True, **options), 2).values[1]
    plain, untimed = without_times
    assert_planted(stats.training.layers, STEPS)
    assert "blocks.1.0" in str(stats)
    assert untimed.training.layers == {}
    assert all(torch.equal(state[name], plain[name]) for name in plain)
    assert not modules._global_forward_hooks | modules._global_forward_pre_hooks


@pytest.mark.parametrize(
    ("kind", "options"), [(LocalSGD, {"local_steps": 3}), (FederatedAveraging, {})]
)
def test_sites_time_their_layers_anew_after_a_reset(kind, options):
    def job(comm):
        (model, optimizer), rates = make(), []
        log = {"log": lambda _, scalars: rates.append(scalars["learning_rate"])}
        trainer = kind(comm, model, optimizer, batch_size=4, time_layers=True, **log, **options)
        for round_ in trainer.rounds(DATA, max_rounds=2):
            for (x,) in round_:
                round_.backward(model(x))
            assert_planted(trainer.stats(reset=True).training.layers, 3)
        return rates

    assert simulate(job, 1).values == {0: [0.1, 0.1]}


def test_a_model_of_one_layer_and_what_is_refused(comm):
    model, rule = nn.Linear(4, 1), ac.optim.SGD(lr=0.1)
    with pytest.raises(ac.InvalidArgument, match="time_layers"):
        Trainer(comm, model, rule, global_batch=4, time_layers="yes")
    with pytest.raises(ac.InvalidArgument, match=r"cannot go with torch\.compile"):
        Trainer(comm, torch.compile(model, backend="eager"), rule, global_batch=4, time_layers=True)
    trainer = Trainer(comm, model, rule, global_batch=4, time_layers=True)
    for step in trainer.steps(DATA):
        for (x,) in step:
            step.backward(model(x).mean())
    assert trainer.stats().training.layers["Linear"].backward.count == 3
