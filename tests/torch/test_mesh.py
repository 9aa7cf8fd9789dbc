"""The Trainer on a mesh equals torch in one process, whatever dies."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer
from actorcomm.torch.parallel import (
    ColumnLinear,
    Mesh,
    MixtureOfExperts,
    Pipeline,
    RowLinear,
    split_layers,
)
from tests.jobs import die

STEPS, BATCH, CLIP_NORM = 20, 12, 0.5
_dice = torch.Generator().manual_seed(0)
DATA = TensorDataset(*torch.randint(0, 7, (2, 37), generator=_dice))  # Its last step has 1 sample.
LOSS = nn.functional.cross_entropy
RULES = {
    "SGD": partial(torch.optim.SGD, lr=0.3, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=0.02),
}
LAYOUTS = {
    "pipeline": ({"pipeline": 2}, "Adam"),
    "tensor": ({"tensor": 2}, "SGD"),
    "expert": ({"expert": 2}, "SGD"),
    "pipeline x tensor": ({"pipeline": 2, "tensor": 2}, "SGD"),
    "expert x tensor": ({"expert": 2, "tensor": 2}, "Adam"),
}


class Mixture(nn.Module):
    """The same as MixtureOfExperts without a capacity, as a plain loop."""

    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(5, len(experts), bias=False), nn.ModuleList(experts)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        every = torch.stack([expert(x) for expert in self.experts], 1)
        picked = every.gather(1, chosen[..., None].expand(-1, -1, 5))
        return (picked * (gates / gates.sum(1, keepdim=True))[..., None]).sum(1)


def whole():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5), nn.LayerNorm(5))
    mixture = Mixture([nn.Linear(5, 5) for _ in range(3)])
    model = nn.Sequential(nn.Embedding(7, 5), block, mixture, nn.Linear(5, 7))
    model[3].weight = model[0].weight
    return model.double()


def optimize(model, rule):
    optimizer = RULES[rule](model.parameters())
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def alone(rule, steps):
    optimizer, scheduler = optimize(model := whole(), rule)
    batches, history = torch.arange(len(DATA)).split(BATCH), []
    for index in range(steps):
        x, y = DATA[batches[index % len(batches)]]
        optimizer.zero_grad()
        (loss := LOSS(model(x), y)).backward()
        history.append(
            (loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM).item())
        )
        optimizer.step()
        scheduler.step()
    total = LOSS(model(DATA[:][0]), DATA[:][1], reduction="sum").item()
    return dict(model.state_dict()), history, total


def spread(comm, layout, **options):
    (sizes, rule), model = LAYOUTS[layout], whole()
    mesh = Mesh(comm, **sizes)
    if comm.rank >= mesh._width or comm.joined_late:  # Only the first replica's weights count.
        for each in model.parameters():
            nn.init.normal_(each)
    if "expert" in sizes:
        router, model[2] = model[2].router, MixtureOfExperts(5, [*model[2].experts], mesh)
        model[2].router = router
    if "tensor" in sizes:
        split_layers(model, mesh, {"1.0": ColumnLinear, "1.2": RowLinear})
    if "pipeline" in sizes:
        model = Pipeline(model, mesh, LOSS, chunks=3, sizes=[2, 2])
    optimizer, scheduler = optimize(model, rule)
    options |= {"scheduler": scheduler, "shuffle": False, "clip_norm": CLIP_NORM, "mesh": mesh}
    return model, Trainer(comm, model, optimizer, global_batch=BATCH, **options)


def train(comm, layout, before=lambda step: None, steps=STEPS, **options):
    (model, trainer), taken = spread(comm, layout, **options), []
    for step in trainer.steps(DATA, max_steps=steps):
        before(step)
        for x, y in step:
            step.backward(model(x, y) if isinstance(model, Pipeline) else LOSS(model(x), y))
        if not step.skipped:
            trainer.extra.setdefault("history", []).append((step.loss, step.grad_norm))
        taken.append(step.index)
    total = trainer.evaluate(DATA, lambda x, y: LOSS(model(x), y, reduction="sum"))
    return (trainer.model_state(), trainer.extra["history"], total), taken


def check(layout, results, steps=STEPS):
    expected = alone(LAYOUTS[layout][1], steps)
    for outcome, _ in results.values():
        torch.testing.assert_close(outcome, expected, rtol=1e-8, atol=1e-9)


def run(layout, ranks, deaths, steps=STEPS, restarts=3, **options):
    def job(comm):
        def before(step):
            if deaths.get(comm.rank) == step.index and not comm.joined_late:
                inject(Kill(comm.rank, during=3))
            sleep(0.06)

        return train(comm, layout, before, steps, **options)

    on_failure = "shrink" if "expert" in layout else "raise"
    results = simulate(job, ranks, restarts=restarts, on_failure=on_failure).values
    check(layout, results, steps)
    return {rank: taken for rank, (_, taken) in results.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_two_replicas_a_death_in_each_costs_no_step(layout):
    ranks = 8 if " x " in layout else 4
    steps = 11 if " x " in layout else STEPS
    options = {"micro_batch": 4, "loss_scale": ac.LossScale(interval=5), "bucket_bytes": 300}
    taken = run(layout, ranks, {0: 2, ranks - 1: 7}, steps, **options)
    assert len(taken) == ranks
    assert taken[1] == list(range(steps))


def test_with_no_whole_replica_left_the_job_waits_for_a_replacement():
    taken = run("pipeline", 4, {0: 2, 3: 2}, 6, balance=True)
    assert taken[1] == [0, 1, 2, 2, 3, 4, 5]


def test_a_stage_without_a_peer_comes_from_a_checkpoint_that_fits_more_replicas(tmp_path, caplog):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 3}
    assert run("pipeline", 2, {1: 4}, 6, **options)[0] == [0, 1, 2, 3, 4, 3, 4, 5]
    assert "falls back from step 4 to the checkpoint of step 3" in caplog.text
    assert run("pipeline", 4, {}, 8, **options)[3] == [6, 7]
    with pytest.raises(ac.CheckpointError, match="the mesh is"):
        run("tensor", 2, {}, 9, **options)


@pytest.mark.parametrize(
    ("restarts", "text"), [(0, "no replacement has come"), (1, "no checkpoint to fall back to")]
)
def test_a_stage_that_is_gone_for_good_is_an_error(restarts, text):
    with pytest.raises(ac.StateLost, match=text):
        run("pipeline", 2, {1: 1}, 4, restarts)


def test_a_spread_model_needs_its_mesh_and_no_zero(comm):
    model = whole()
    mesh = Mesh(comm)
    staged = Pipeline(model, mesh, LOSS, chunks=1)
    with pytest.raises(ac.InvalidArgument, match="pass that as mesh="):
        Trainer(comm, staged, ac.optim.SGD(), global_batch=1)
    with pytest.raises(ac.InvalidArgument, match="cannot go with zero_stage"):
        Trainer(comm, staged, ac.optim.SGD(), global_batch=1, mesh=mesh, zero_stage=1)
    with pytest.raises(ac.InvalidArgument, match="needs a multiple of 2 ranks"):
        Mesh(comm, pipeline=2)


def loses_a_stage(comm):
    def before(step):
        if (step.index, comm.rank, comm.joined_late) == (5, 1, False):
            die()

    return train(comm, "pipeline", before)


def test_a_sigkill_in_pipeline_by_data_changes_no_weight(jobs):
    results = jobs.run(loses_a_stage, 4, restarts=0)
    assert sorted(results) == [0, 2, 3]
    check("pipeline", results)


def test_an_overflow_in_one_stage_skips_the_step_on_all():
    def job(comm):
        model, trainer = spread(comm, "pipeline", loss_scale=ac.LossScale(initial=1024))
        before, seen = [each.clone() for each in model.parameters()], []
        if comm.rank == 1:
            spoiler = next(model.parameters()).register_hook(lambda gradient: gradient * torch.inf)
        for step in trainer.steps(DATA, max_steps=2):
            for x, y in step:
                step.backward(model(x, y))
            is_unchanged = all(map(torch.equal, before, model.parameters()))
            seen.append((step.skipped, step.loss_scale, is_unchanged))
            if comm.rank == 1:
                spoiler.remove()
        return seen

    expected = [(True, 1024, True), (False, 512, False)]
    assert simulate(job, 2).values == {0: expected, 1: expected}
