"""ZeRO beyond the oracles: losses that take a shard, checkpoints, offload and meta models."""

import dataclasses
import math
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn, optim

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer
from tests.torch.cases import ADAM, DATA, Case, Net
from tests.torch.test_oracles import take


def train(comm, case, steps, before=lambda step: None):
    (model, trainer), taken = case.trainer(comm), []
    for step in trainer.steps(DATA, max_steps=steps):
        before(step)
        take(case, model, trainer, step)
        taken.append(step.index)
        sleep(0.06)
    return (trainer.model_state(), trainer.extra["history"]), taken


def run(case, ranks, steps=8, deaths=None, **options):
    """`deaths` has a step for each rank that dies. Returns the steps that the last rank took."""

    def job(comm):
        def before(step):
            if (deaths or {}).get(comm.rank) == step.index and not comm.joined_late:
                inject(Kill(comm.rank, during=during))

        return train(comm, case, steps, before)

    during = options.pop("during", None)
    results = simulate(job, ranks, **options).values
    case.check([outcome for outcome, _ in results.values()])
    return results[max(results)][1]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_death_at_any_point_of_a_step_or_of_the_mending_loses_no_step(stage):
    case = Case(ADAM, {"zero_stage": stage, "replicas": 3, "bucket_bytes": 600})
    for seed in range(4):
        taken = run(case, 4, 5, {0: 2, 1: 2}, during=25, seed=seed)
        assert taken == list(range(5))


def test_a_second_holder_is_on_another_node():
    assert run(Case(ADAM, {"zero_stage": 3}), [2, 2], 4, {0: 2, 1: 2}) == [0, 1, 2, 3]


@pytest.mark.parametrize(("stage", "replicas", "deaths"), [(1, 1, {0: 5}), (3, 2, {0: 5, 1: 5})])
def test_a_shard_that_is_gone_means_a_fall_back(stage, replicas, deaths, tmp_path, caplog):
    options = {"zero_stage": stage, "replicas": replicas}
    with pytest.raises(ac.StateLost, match="no checkpoint to fall back to"):
        run(Case(ADAM, options), 3, 8, deaths)
    case = Case(ADAM, options | {"checkpoint_dir": tmp_path, "checkpoint_every": 3})
    assert run(case, 3, 8, deaths) == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7]
    assert "falls back from step 5 to the checkpoint of step 3" in caplog.text


def test_a_rank_that_drains_hands_its_only_copy_on():
    def job(comm):
        return train(comm, case, 6, lambda step: step.index == comm.rank < 2 and comm.drain())

    case = Case(ADAM, {"zero_stage": 3, "replicas": 1})
    results = simulate(job, 3).values
    outcome, taken = results.pop(2)
    assert not any(results.values())
    assert taken == list(range(6))
    case.check([outcome])


@pytest.mark.parametrize("ours", [None, partial(ac.optim.AdamW, 0.02)])
def test_a_checkpoint_loads_at_any_size_and_stage(tmp_path, ours):
    for number, (stage, ranks) in enumerate([(3, 4), (1, 3), (0, 2), (3, 1), (2, 2)]):
        case = Case(ADAM, {"zero_stage": stage, "checkpoint_dir": tmp_path}, ours=ours)
        assert run(case, ranks, 2 * number + 2) == [2 * number, 2 * number + 1]


def test_shards_are_restored_from_disks_that_only_some_ranks_see(tmp_path):
    def job(comm, steps):
        folder = tmp_path / str(comm.rank if steps == 2 else comm.rank + 1)
        case = Case(ADAM, {"zero_stage": 3, "checkpoint_dir": folder})
        return train(comm, case, steps)

    simulate(partial(job, steps=2), [1, 1, 1])
    outcome, taken = simulate(partial(job, steps=4), [1, 1]).values[1]
    assert taken == [2, 3]
    Case(ADAM).check([outcome])


@pytest.mark.parametrize(
    "name", ["Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Rprop", "ASGD"]
)
def test_each_optimizer_that_is_sharded_equals_itself(name):
    run(Case(getattr(optim, name), {"zero_stage": 2}, rtol=1e-6), 3, 4, {0: 2}, restarts=0)


@pytest.mark.parametrize("stage", [1, 3])
def test_offloaded_state_lies_in_a_file_and_is_counted(stage, tmp_path):
    def job(comm):
        model, trainer = case.trainer(comm)
        for step in trainer.steps(DATA, max_steps=5):
            if (step.index, comm.rank) == (2, 0):
                inject(Kill(0))
            take(case, model, trainer, step)
        [piece, *_] = trainer._stepper._scheme.learner.store["strided"]
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
        address = piece.moments["exp_avg"].data_ptr()
        assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)
        assert comm.stats().bytes_paged_out >= 2 * 2 * 8 * sum(map(torch.numel, model.parameters()))
        return trainer.model_state(), trainer.extra["history"]

    case = Case(ADAM, {"zero_stage": stage, "offload": tmp_path})
    case.check([*simulate(job, 3, restarts=0).values.values()])
    assert not [*tmp_path.iterdir()]


def tower():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(5))
    return nn.Sequential(*blocks)


X = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))


def train_tower(comm, model, look=lambda: None, **options):
    trainer = Trainer(
        comm,
        model,
        optim.SGD(model.parameters(), 0.1, 0.9),
        global_batch=16,
        micro_batch=4,
        **options,
    )
    first = trainer.model_state()
    for step in trainer.steps(X):
        for x in step:
            loss = model(x).square().mean()
            look()
            step.backward(loss)
    return first, trainer.model_state(), trainer.evaluate(X, lambda x: model(x).sum())


@pytest.mark.parametrize("source", ["reset", "a function", "a file"])
def test_a_meta_model_has_the_same_values_at_any_size_and_stage(source, tmp_path):
    def fill(module):
        module.reset_parameters()
        nn.init.constant_(module.bias, 0.5)

    def job(comm, stage):
        with torch.device("meta"):
            model = tower()
        return train_tower(comm, model, zero_stage=stage, init=init)

    save_file(saved := tower().state_dict(), tmp_path / "model.safetensors")
    init = {"reset": None, "a function": fill, "a file": tmp_path}[source]
    whole = simulate(partial(job, stage=0), 1).values[0]
    sharded = simulate(partial(job, stage=3), 3).values[2]
    torch.testing.assert_close(sharded[0], whole[0], rtol=0, atol=0)
    torch.testing.assert_close(sharded, whole, rtol=1e-4, atol=1e-5)
    if source == "a file":
        torch.testing.assert_close(sharded[0], dict(saved))
    assert (sharded[0]["2.0.bias"] == 0.5).all() == (source == "a function")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_at_stage_3_neither_the_model_nor_autograd_keeps_a_layer(comm, precision):
    def look():
        assert all(each.isnan().all() for each in model.parameters())

    def keep(tensor):
        shapes.add(tuple(tensor.shape))
        return tensor.detach()

    model, shapes = tower(), set()
    twin = tower()
    twin.load_state_dict(model.state_dict())
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        sharded = train_tower(comm, model, look, zero_stage=3, precision=precision)
    assert (4, 8) in shapes
    assert (8, 8) not in shapes
    torch.testing.assert_close(sharded, train_tower(comm, twin, precision=precision))
    with pytest.raises(ac.InvalidArgument, match="only inside a step or evaluate"):
        model(X)


def test_ranks_may_run_layers_in_different_orders_and_die_in_an_evaluation():
    def job(comm, stage):
        def forward(x):
            for number in x[0].argsort()[: 2 + (x[0, 0] > 0)] % 5:
                x = model[number](x)
            return x

        def measure(x):
            if comm.rank == 1:
                inject(Kill(1, during=3))
            return forward(x).sum()

        torch.manual_seed(0)
        model = tower().double()
        optimizer = optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        trainer = Trainer(comm, model, optimizer, global_batch=16, micro_batch=4, zero_stage=stage)
        for step in trainer.steps(X.double()):
            model[0].requires_grad_(step.index == 1)
            for x in step:
                step.backward(forward(x)[:, 0].exp().mean())
        return trainer.evaluate(X.double(), measure), trainer.model_state()

    whole = simulate(partial(job, stage=0), 1).values[0]
    torch.testing.assert_close(simulate(partial(job, stage=3), 3, restarts=0).values[2], whole)


def two_values(comm, gradient, **options):
    model = nn.ParameterList([torch.zeros(2)])
    trainer = Trainer(comm, model, ac.optim.SGD(1), global_batch=2, zero_stage=2, **options)
    steps = []
    for step in trainer.steps(range(4)):
        for _ in step:
            step.backward(model[0] @ torch.tensor(gradient(step)))
        steps.append((step.grad_norm, step.skipped, step.loss_scale))
    return model[0].tolist(), steps


@pytest.mark.parametrize("replicas", [1, 2])
def test_clipping_counts_each_shard_once(replicas):
    job = partial(two_values, gradient=lambda _: [3.0, 4.0], clip_norm=1, replicas=replicas)
    for weights, steps in simulate(lambda comm: job(comm), 2).values.values():
        assert (weights, steps[0][0]) == (pytest.approx([-1.2, -1.6]), 5)


def test_an_overflow_in_one_shard_skips_the_step_on_all():
    def job(comm):
        def gradient(step):
            return [1.0, math.inf if (step.index, comm.rank) == (0, 1) else 1.0]

        return two_values(comm, gradient, loss_scale=ac.LossScale(initial=1024), codec="bf16")

    for weights, steps in simulate(job, 2).values.values():
        assert weights == [-1, -1]
        assert [each[1:] for each in steps] == [(True, 1024), (False, 512)]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"optimizer": optim.Adafactor}, "cannot shard Adafactor"),
        ({"options": {"zero_stage": 1, "codec": "topk"}}, "use fp16 or bf16"),
        ({"options": {"zero_stage": 2, "reproducible": True}}, "cannot go with reproducible"),
        ({"options": {"zero_stage": 2, "balance": True}}, "use zero_stage=1"),
        ({"options": {"zero_stage": 4}}, "0, 1, 2 or 3"),
        ({"options": {"offload": "cpu"}}, "needs a zero_stage"),
        ({"options": {"zero_stage": 1, "offload": __file__}}, "a folder that can be written"),
        ({"options": {"init": print}}, "meta device"),
        ({"model": partial(Net, is_complex=True)}, "complex parameter turn"),
    ],
)
def test_what_cannot_be_sharded_is_refused(comm, changes, text):
    with pytest.raises(ac.InvalidArgument, match=text):
        dataclasses.replace(Case(options={"zero_stage": 1}), **changes).trainer(comm)


def test_a_meta_parameter_that_nothing_fills_is_named(comm):
    with torch.device("meta"):
        model = nn.ParameterDict({"bare": torch.zeros(2)})
    with pytest.raises(ac.InvalidArgument, match="bare has got no values"):
        Trainer(comm, model, ac.optim.SGD(), global_batch=1)


def test_a_replacement_may_join_while_another_rank_drains(tmp_path):
    def job(comm):
        def before(step):
            if (step.index, comm.rank, comm.joined_late) == (2, 0, False):
                inject(Kill(0))
            if step.index == 2 + delay and comm.rank == 1:
                comm.drain()

        return train(comm, case, 8, before)

    for delay in range(3):
        case = Case(ADAM, {"zero_stage": 3, "checkpoint_dir": tmp_path / str(delay)})
        results = simulate(job, 3, time_limit=60).values
        case.check([results[rank][0] for rank in (0, 2)])


def in_two_calls(comm, dies_at=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
    trainer = Trainer(comm, model, optimizer, global_batch=16, **options)
    for end in (3, 9):
        for step in trainer.steps(X, max_steps=end):
            if (step.index, comm.rank, comm.joined_late) == (dies_at, 0, False):
                inject(Kill(0))
            for x in step:
                step.backward(model(x).exp().mean())
            sleep(0.1)
        if (end, dies_at, comm.rank, comm.joined_late) == (3, "between", 0, False):
            inject(Kill(0))
        if end == 3:
            optimizer.param_groups[0]["lr"] /= 10
            model[0].weight.data.mul_(0.5)
    return trainer.model_state()


@pytest.mark.parametrize("replicas", [1, 2])
def test_code_between_two_calls_has_its_effect_once_on_shards(replicas, tmp_path):
    def job(comm, dies_at, folder):
        options = {"zero_stage": 1, "replicas": replicas, "checkpoint_dir": tmp_path / folder}
        return in_two_calls(comm, dies_at, **options)

    expected = simulate(lambda comm: in_two_calls(comm), 1).values[0]
    torch.testing.assert_close(simulate(lambda comm: job(comm, 5, "a"), 3).values[0], expected)
    if replicas == 1:
        for first in (0, 3):  # A call's first step has a checkpoint to fall back to.
            results = simulate(partial(job, dies_at=first, folder=str(first)), 3).values
            torch.testing.assert_close(results[1], expected)
        with pytest.raises(ac.StateLost, match="from an earlier call"):
            simulate(lambda comm: job(comm, "between", "b"), 3)
        resumed = simulate(lambda comm: job(comm, None, "b"), 2).values[0]
        torch.testing.assert_close(resumed, expected)


class Turning(nn.Conv2d):
    def forward(self, x):
        weight = self.weight.to(memory_format=torch.channels_last)
        return nn.functional.conv2d(x.view(-1, 2, 2, 2), weight).flatten(1)


def test_at_stage_3_hooks_see_the_weights_and_a_copy_keeps_its_layout(comm):
    def trained(stage):
        torch.manual_seed(0)
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), Turning(2, 3, 2, bias=False))
        return train_tower(comm, model, zero_stage=stage)

    torch.testing.assert_close(trained(3), trained(0))


def test_a_newcomer_does_not_stand_in_for_a_checkpoint_of_step_0(tmp_path):
    def job(comm, first, steps):
        if steps and not comm.joined_late:
            comm.sync({"has": "state"}).wait()
            if comm.rank == 2:
                inject(Kill(2))
            sleep(5)  # Its replacement is there for the trainer's first sync.
        params = {"w": np.full(6, first)}
        options = {"global_batch": 3, "zero_stage": 1, "checkpoint_dir": tmp_path}
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), **options)
        for step in trainer.steps(9, max_steps=steps):
            for _ in step:
                step.add({"w": np.ones(6)}, 0.0)
        return params["w"].round(6).tolist()

    simulate(partial(job, first=5.0, steps=0), 3)
    resumed = simulate(partial(job, first=0.0, steps=2), 3).values
    assert resumed == dict.fromkeys(range(3), [3.0] * 6)


def test_a_replacements_first_weights_do_not_replace_a_shard_lost_in_step_0(tmp_path):
    def job(comm):
        params = {name: np.full(6, float(comm.rank)) for name in "abc"}
        options = {"global_batch": 3, "zero_stage": 1, "replicas": 1, "checkpoint_dir": tmp_path}
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), **options)
        for step in trainer.steps(9, max_steps=2):
            sleep(1)
            if (comm.rank, comm.joined_late) == (2, False):
                inject(Kill(2))
            for _ in step:
                step.add({name: np.ones(6) for name in params}, 0.0)
            sleep(5)  # The replacement is there for the next sync.
        return np.concatenate([*params.values()]).round(6).tolist()

    assert simulate(job, 3).values == dict.fromkeys(range(3), [-2.0] * 18)
