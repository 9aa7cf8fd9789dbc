"""Trains with any set of a trainer's features on simulated ranks, and compares with torch alone."""

import contextlib
from functools import partial

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import IterableDataset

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
from tests.torch.test_mesh import BATCH, DATA, LOSS, whole

STEPS, BREAK = 9, 2  # A job that is to resume stops at the break.
DEATH, DRAIN = 3, 6
MESHES = ("pipeline", "tensor", "expert")
_TUNING = {"micro_batch": (1, 3), "every": 2, "bucket_bytes": (64, 999), "trial_steps": 1}
OPTIONS = {
    "codec": {"codec": "topk:fraction=1"},
    "fp16 codec": {"codec": "fp16"},
    "zero 1": {"zero_stage": 1},
    "zero 2": {"zero_stage": 2},
    "zero 3": {"zero_stage": 3},
    "one replica": {"replicas": 1},
    "offload": {},
    "clip_norm": {"clip_norm": 0.5},
    "precision": {"precision": "bf16", "loss_scale": ac.LossScale(interval=2)},
    "micro_batch": {"micro_batch": 5},
    "balance": {"balance": True},
    "reproducible": {"reproducible": True},
    "tune": {"tune": ac.Tuning(**_TUNING)},
    "recompute": {"recompute": True},
    "time_layers": {"time_layers": True},
}
FEATURES = (
    *(*OPTIONS, *MESHES, "our optimizer", "scheduler", "workers", "stream", "resume", "two calls"),
    *("evaluate", "export", "log", "async", "death", "drain", "arrays"),
)


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[number] for number in range(len(DATA)))


def total_loss(model, x, y):
    return LOSS(model(x), y, reduction="sum")


def rate(updates):
    return 0.3 * 0.9**updates


def alone(features):
    optimizer = torch.optim.SGD((model := whole()).parameters(), 0.3, 0.9)
    batches, history = torch.arange(len(DATA)).split(BATCH), []
    limit = 0.5 if "clip_norm" in features else torch.inf
    for index in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate(index * ("scheduler" in features))
        x, y = DATA[batches[index % len(batches)]]
        optimizer.zero_grad()
        (loss := LOSS(model(x), y)).backward()
        history.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), limit).item()])
        optimizer.step()
        if "evaluate" in features:
            history[-1].append(total_loss(model, *DATA[:]).item())
    return dict(model.state_dict()), history


class Script:
    """What one rank runs."""

    def __init__(self, comm, features, folder, logged):
        self.comm, self.features, self.folder = comm, features, folder
        self.model, options = whole(), {"shuffle": False, "bucket_bytes": 600}
        if {"one replica", "offload"} & features:
            options["zero_stage"] = 1
        for name in sorted(features & OPTIONS.keys()):
            options |= OPTIONS[name]
        if "offload" in features:
            options["offload"] = folder
        if {"resume", "one replica"} & features:
            options |= {"checkpoint_dir": folder / "run", "checkpoint_every": 2}
        if "log" in features:
            options["log"] = lambda step, scalars: logged.update({step: scalars["loss"]})
        if axes := features.intersection(MESHES):
            options["mesh"] = self._spread(Mesh(comm, **dict.fromkeys(axes, 2)))
        optimizer, scheduler = ac.optim.SGD(0.3, momentum=0.9), rate
        if not {"our optimizer", "arrays"} & features:
            optimizer = torch.optim.SGD(self.model.parameters(), 0.3, 0.9)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options |= {"scheduler": scheduler} if "scheduler" in features else {}
        options |= {"global_batch": BATCH, "extra": {"history": []}}
        self.data = Stream() if "stream" in features else DATA
        self.loading = {"num_workers": 1} if "workers" in features else {}
        if "arrays" in features:
            params = {name: each.detach().numpy() for name, each in self.model.named_parameters()}
            self.trainer = ac.ArrayTrainer(comm, params, optimizer, **options)
            self.data, self.loading = len(DATA), {}
        else:
            self.trainer = Trainer(comm, self.model, optimizer, **options)

    def _spread(self, mesh):
        model = self.model
        if mesh.expert.size > 1:
            router, model[2] = model[2].router, MixtureOfExperts(5, [*model[2].experts], mesh)
            model[2].router = router
        if mesh.tensor.size > 1:
            split_layers(model, mesh, {"1.0": ColumnLinear, "1.2": RowLinear})
        if mesh.pipeline.size > 1:
            self.model = Pipeline(model, mesh, LOSS, chunks=2, sizes=[2, 2])
        return mesh

    def calls(self, until):
        self.until = until
        for end in (
            [BREAK + 2, until] if "two calls" in self.features and until > BREAK else [until]
        ):
            yield self.trainer.steps(self.data, max_steps=end, **self.loading)

    def before(self, step):
        comm, features = self.comm, self.features
        assert not ("resume" in features and step.index < BREAK < self.until), "it began afresh"
        if "death" in features and (step.index, comm.rank, comm.joined_late) == (DEATH, 0, False):
            inject(Kill(0, during=8))
        if "drain" in features and (step.index, comm.rank) == (DRAIN, 2):
            comm.drain()

    def compute(self, step, batch):
        model = self.model
        sleep(0.04 * (1 + self.comm.rank))
        if "arrays" not in self.features:
            x, y = batch
            step.backward(model(x, y) if isinstance(model, Pipeline) else LOSS(model(x), y))
            return
        (x, y), params = DATA[batch], dict(model.named_parameters())
        found = torch.autograd.grad((loss := LOSS(model(x), y)) * step.loss_scale, params.values())
        step.add(
            {name: each.numpy() for name, each in zip(params, found, strict=True)}, loss.item()
        )

    def after(self, step):
        if not step.skipped:
            self.trainer.extra["history"].append(row := [step.loss, step.grad_norm])
            if "evaluate" in self.features:
                with contextlib.suppress(ac.StateLost):  # The next step falls back.
                    row.append(self.trainer.evaluate(self.data, self.measure))

    def measure(self, batch):
        return total_loss(self.model, *(DATA[batch] if "arrays" in self.features else batch))

    def outcome(self):
        state = self.trainer.model_state()
        if "export" in self.features:
            state = load_file(self.trainer.export(self.folder))
        state = {name: torch.as_tensor(each) for name, each in state.items()}
        return {"3.weight": state["0.weight"]} | state, self.trainer.extra["history"]


def blocking(make, until, comm):
    script = make(comm)
    for steps in script.calls(until):
        for step in steps:
            script.before(step)
            for batch in step:
                script.compute(step, batch)
            script.after(step)
    return script.outcome()


async def asynchronous(make, until, comm):
    script = make(comm)
    for steps in script.calls(until):
        async for step in steps:
            script.before(step)
            async for batch in step:
                script.compute(step, batch)
            script.after(step)
    return script.outcome()


def check(features, folder, seed=0, is_saved=False):
    """A set of features that does not go together raises `InvalidArgument`."""
    features, logged = set(features), {}
    width = 2 ** len(features.intersection(MESHES))
    make = partial(Script, features=features, folder=folder, logged=logged)
    job = partial(asynchronous if "async" in features else blocking, make)
    if "resume" in features and not is_saved:
        simulate(partial(job, BREAK), max(2, width))
    ranks = [2, 1] if width == 1 else [width, width]
    values = simulate(partial(job, STEPS), ranks, seed=seed, time_limit=200).values
    assert values.keys() == set(range(sum(ranks)))
    assert "drain" not in features or values.pop(2) is None
    state, history = alone(features)
    # Another processor draws slightly different first weights than the one that saved.
    tolerance = 2e-2 if "fp16 codec" in features else 1e-4 if is_saved else 1e-8
    for outcome in values.values():
        torch.testing.assert_close(outcome, (state, history), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(outcome, values[1], rtol=0, atol=0)
    if "log" in features:
        assert logged == {step: row[0] for step, row in enumerate(values[1][1])}
