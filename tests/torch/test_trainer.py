"""What a step does to a module, and what a replacement gets."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0), dtype=torch.double)


def stack(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4)).double()


def make(comm, model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return Trainer(comm, model, optimizer, **{"global_batch": 8, "shuffle": False} | options)


def take(model, step):
    for x in step:
        step.backward(model(x).square().mean())


def test_a_parameter_that_only_an_early_micro_batch_uses_is_reduced_too():
    def job(comm):
        model = nn.ParameterDict({name: torch.zeros(()) for name in "ab"})
        trainer = make(comm, model, ac.optim.SGD(1), global_batch=4, micro_batch=1, bucket_bytes=1)
        for step in trainer.steps(range(4)):
            for name, _ in zip("ab_", step, strict=False):
                step.backward(2 * model[name] * (comm.rank + 1))
        return [model[name].item() for name in "ab"]

    assert simulate(job, 2).values == {0: [-1.5, -1.5], 1: [-1.5, -1.5]}


def test_a_bucket_is_reduced_while_backward_runs():
    def job(comm):
        model, seen = stack(), []
        trainer = make(comm, model, bucket_bytes=160)
        totals = trainer._stepper.sums.total_by_name

        def look(_):
            sleep(1)
            seen.append(totals["1.weight"].copy())

        for step in trainer.steps(X, max_steps=1):
            totals["1.weight"].fill(0)
            for x in step:
                (hidden := model[0](x)).register_hook(look)
                step.backward(model[1](hidden).square().mean())
        return torch.from_numpy(seen[0])

    (model := stack())(X[:8]).square().mean().backward()
    torch.testing.assert_close(simulate(job, 2).values[1], model[1].weight.grad)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("noise", torch.arange(4.0), persistent=False)

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return x + self.noise


@pytest.mark.parametrize("recompute", [False, [nn.BatchNorm1d]])
def test_buffers_end_as_the_mean_of_what_the_micro_batches_left(recompute):
    def job(comm):
        model = stack(nn.BatchNorm1d(4), Remembering())
        model[2].noise += comm.rank
        trainer = make(comm, model, ac.optim.SGD(0), micro_batch=4, recompute=recompute)
        for step in trainer.steps(X):
            if (step.index, comm.rank) == (1, 1):
                inject(Kill(1, during=3))
            take(model, step)
        return dict(model.named_buffers())

    model = stack(nn.BatchNorm1d(4), Remembering())
    for batch in X.split(8):
        copies = [copy.deepcopy(model) for _ in range(2)]
        for each, x in zip(copies, batch.split(4), strict=True):
            each(x)
        for own, first, second in zip(*(each.buffers() for each in (model, *copies)), strict=True):
            own.copy_((first + second) / 2)
    for buffers in simulate(job, 3, restarts=0).values.values():
        torch.testing.assert_close(buffers, dict(model.named_buffers()))


def test_batchnorm_never_gets_a_single_sample_from_a_short_step_or_a_loss():
    def job(comm):
        model = stack(nn.BatchNorm1d(4))
        for step in make(comm, model, global_batch=12).steps(X[:17]):
            if comm.rank == 3:
                inject(Kill(3, during=1))
            take(model, step)
        return step.shares

    assert simulate(job, 4, restarts=0).values[0] == {0: 3, 1: 2, 2: 0}


def test_what_a_script_switches_on_the_way_reaches_a_replacement():
    def job(comm, victim):
        model = stack(nn.BatchNorm1d(4))
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1:].parameters(), 0.1)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
        best = torch.zeros(())
        trainer = make(comm, model, optimizer, micro_batch=4, extra={"p": plateau, "best": best})
        for step in trainer.steps(X, max_steps=12):
            if (step.index, comm.rank, comm.joined_late) == (5, victim, False):
                inject(Kill(victim))
            take(model, step)
            if step.index == 2:
                model[1].eval()
                optimizer.add_param_group({"params": [*model[0].requires_grad_().parameters()]})
            plateau.step(step.loss)
            best += step.loss
            sleep(0.1)
        return trainer.model_state(), [group["lr"] for group in optimizer.param_groups], best

    calm = simulate(lambda comm: job(comm, None), 2).values[0]
    assert not torch.equal(calm[0]["0.weight"], stack()[0].weight)
    torch.testing.assert_close(simulate(lambda comm: job(comm, 1), 2).values[1], calm)


def test_averaged_weights_are_lent_and_equal_torchs(comm):
    model, theirs = stack(nn.BatchNorm1d(4)), stack(nn.BatchNorm1d(4))
    trainer = make(comm, model, ac.optim.AveragedAdam(0.1, gamma=0.8, weight_decay=0.01))
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.1)
    average = swa_utils.AveragedModel(theirs, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    for step in trainer.steps(X, epochs=2):
        take(model, step)
        optimizer.zero_grad()
        theirs(X.split(8)[step.index % 3]).square().mean().backward()
        optimizer.step()
        average.update_parameters(theirs)
        with trainer.averaged():
            torch.testing.assert_close(model[2].weight, average.module[2].weight)
            swa_utils.update_bn([X], model)
    torch.testing.assert_close(trainer.model_state(), dict(theirs.state_dict()))
    with trainer.averaged(), pytest.raises(ac.InvalidArgument, match="before the next step"):
        next(trainer.steps(X, epochs=3))


def test_recompute_keeps_fewer_activations(comm):
    def kept_bytes(recompute):
        model, sizes = stack(*(stack(nn.Tanh(), nn.Tanh(), nn.Tanh()) for _ in range(3))), []
        names = [*model.state_dict()]
        for step in make(comm, model, recompute=recompute, global_batch=24).steps(X):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda each: sizes.append(each.nbytes) or each, lambda each: each
            ):
                take(model, step)
        assert [*model.state_dict()] == names
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 2


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_rank_that_runs_out_of_memory_backs_off_and_the_model_is_the_same(where, caplog):
    def job(comm, room):
        model, sizes = stack(), []
        for step in make(comm, model, global_batch=12, bucket_bytes=1).steps(X):
            for x in step:
                with step.backing_off():
                    hidden, too_much = model[0](x), 1 << 60 if len(x) > room[comm.rank] else 0
                    if where == "forward":
                        torch.empty(too_much, dtype=torch.uint8)
                    hidden.register_hook(
                        lambda g, n=too_much: g + torch.empty(n, dtype=torch.uint8)[:0].sum()
                    )
                    step.backward(model[1](hidden).square().mean())
                    sizes.append(len(x))
        return model.state_dict(), sizes

    roomy = simulate(lambda comm: job(comm, [6, 6]), 2).values
    tight = simulate(lambda comm: job(comm, [6, 2]), 2).values
    assert [tight[rank][1] for rank in (0, 1)] == [[6] * 2, [2] * 6]
    torch.testing.assert_close(tight[0][0], roomy[0][0])
    assert "rank 1 ran out of memory on 6 samples" in caplog.text
    with pytest.raises(RuntimeError, match="allocate"):
        simulate(lambda comm: job(comm, [6, 0]), 2)


def test_a_backward_that_fails_half_way_cannot_be_counted_twice(comm):
    model = stack()
    step = next(make(comm, model).steps(X))
    (hidden := model[0](next(step))).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step.backward(model[1](hidden).mean())
    with pytest.raises(ac.InvalidArgument, match="failed half way"):
        step.backward(model(X).mean())
    step._share.leave()


def test_lines_left_over_from_a_plain_loop_do_no_harm(comm):
    def train(has_leftovers):
        model = stack()
        trainer = make(comm, model)
        for step in trainer.steps(X):
            take(model, step)
            if has_leftovers:
                trainer.optimizer.step()
                model(X).sum().backward()
        return trainer.model_state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


async def test_it_works_with_async_for_and_lets_go_of_the_model():
    async with ac.connect() as comm:
        model, losses = stack(), []
        trainer = make(comm, model)
        async for step in trainer.steps(X, epochs=9):
            async for x in step:
                step.backward(model(x).square().mean())
            losses.append(step.loss)
        assert losses[-3] < losses[0] / 2
        sums = weakref.ref(trainer._stepper.sums)
        del trainer, step
        make(comm, stack())
        gc.collect()
        assert sums() is None
        assert not model[0].weight._post_accumulate_grad_hooks


@pytest.mark.parametrize("loss", [lambda y: y, lambda y: y.mean().detach(), lambda y: 1.0])
def test_a_bad_loss_changes_nothing(comm, loss):
    model = stack()
    for step in make(comm, model).steps(X):
        for x in step:
            with pytest.raises(ac.InvalidArgument, match="one number that requires a gradient"):
                step.backward(loss(model(x)))
            step.backward(model(x).mean())
        assert not step.skipped


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda m, o: {"model": {}}, "must be a torch.nn.Module"),
        (lambda m, o: {"model": nn.LazyLinear(2)}, "no values yet"),
        (lambda m, o: {"model": nn.DataParallel(m)}, "pass the plain module"),
        (lambda m, o: {"model": m.requires_grad_(False)}, "requires a gradient"),
        (lambda m, o: {"optimizer": torch.optim.SGD}, "must be one of torch.optim's"),
        (lambda m, o: {"optimizer": torch.optim.LBFGS(m.parameters())}, "needs no closure"),
        (lambda m, o: {"scheduler": lr_scheduler.ReduceLROnPlateau(o)}, "extra="),
        (lambda m, o: {"scheduler": lambda n: 0.1}, "LambdaLR"),
        (lambda m, o: {"recompute": True}, "finds no block"),
        (lambda m, o: {"precision": "fp8"}, "precision must be one of"),
        (lambda m, o: {"reproducible": True, "codec": "fp16"}, "cannot go with a codec"),
        (lambda m, o: {"checkpoint_every": 5}, "need a checkpoint_dir"),
        (lambda m, o: {"microbatch": 5}, "no option 'microbatch'; it has .*micro_batch"),
        (lambda m, o: {"tune": "yes"}, "Tuning"),
    ],
)
def test_bad_settings_are_named(comm, change, text):
    model = stack()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ac.InvalidArgument, match=text):
        Trainer(
            comm,
            **{"model": model, "optimizer": optimizer, "global_batch": 4}
            | change(model, optimizer),
        )


def test_an_optimizer_of_another_models_parameters_is_refused(comm):
    with pytest.raises(ac.InvalidArgument, match="none of the model's parameters"):
        make(comm, stack(), torch.optim.SGD(stack().parameters()))


def on_any_ranks(train):
    """What `train(comm)` gives must not depend on who computes it."""
    alone = simulate(train, 1).values[0]
    for result in simulate(train, 3).values.values():
        torch.testing.assert_close(result, alone, rtol=0, atol=0)
    return alone


def test_what_is_switched_at_the_top_of_a_step_holds_for_all_of_it():
    def train(comm):
        model, seen = stack(nn.BatchNorm1d(4)), set()
        model[0].requires_grad_(False)
        for step in make(comm, model, reproducible=True).steps(X):
            model[0].requires_grad_(step.index == 1)
            model[1].running_mean.fill_(7)
            for x in step:
                seen.add(model[1].running_mean[0].item())
                step.backward(model(x).square().mean())
                model(x).sum().backward()  # Neither its gradients nor its statistics count.
        assert seen == {7}
        return model.state_dict()

    assert not torch.equal(on_any_ranks(train)["0.weight"], stack()[0].weight)


def test_a_shared_layer_under_reentrant_checkpointing_keeps_the_bits():
    def train(comm):
        model = stack().float()
        for step in make(comm, model, reproducible=True, bucket_bytes=1).steps(X.float()):
            for x in step:
                hidden = model[0](x)
                for _ in range(4):
                    hidden = checkpoint(model[1], hidden, use_reentrant=True)
                step.backward(hidden.mean())
        return model.state_dict()

    on_any_ranks(train)


class Observing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("graph", torch.eye(4).to_sparse())

    def forward(self, x):
        self.least.copy_(self.least.minimum(x.detach().min()))
        return x


def test_buffers_stay_finite_from_an_infinite_start_and_past_a_nan_without_weight():
    def train(comm):
        model, data = stack(Observing(), nn.BatchNorm1d(4)), X[:23].clone()
        data[0] = torch.nan
        for step in make(comm, model, reproducible=True).steps(data):  # It ends with 2 + 2 + 3.
            for x in step:
                step.backward(model(x).mean(), weight=0 if x.isnan().any() else None)
        return model[1].least, model[2].running_var

    assert all(each.isfinite().all() for each in on_any_ranks(train))


@pytest.mark.parametrize("event", ["a death", "a resume"])
def test_code_between_two_calls_has_its_effect_once(event, tmp_path):
    def job(comm, stop=None, **options):
        model = stack()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 2])
        extra = {"schedule": lr_scheduler.SequentialLR(optimizer, parts, [3]), "losses": []}
        trainer = make(comm, model, optimizer, extra=extra, **options)
        for epoch in range(1, 7)[:stop]:
            for step in trainer.steps(X, epochs=epoch):
                if (event, step.index, comm.rank, comm.joined_late) == ("a death", 6, 1, False):
                    inject(Kill(1))
                take(model, step)
                sleep(0.1)
            extra["losses"].append(trainer.evaluate(X, lambda x: model(x).square().sum()))
            extra["schedule"].step()
        return trainer.model_state(), optimizer.param_groups[0]["lr"], extra["losses"]

    options = {"checkpoint_dir": tmp_path} if event == "a resume" else {}
    if options:
        simulate(lambda comm: job(comm, 2, **options), 1)
    result = simulate(lambda comm: job(comm, **options), 2).values[1]
    torch.testing.assert_close(result, simulate(job, 1).values[0])


@pytest.mark.parametrize("options", [{}, {"codec": "topk:fraction=1"}])
def test_a_large_gradients_memory_takes_its_total_and_a_loss_spoils_neither(options, monkeypatch):
    def train(comm):
        model = stack()
        for step in (trainer := make(comm, model, micro_batch=2, **options)).steps(X):
            if (step.index, comm.rank) == (1, 1):
                inject(Kill(1, during=4))
            take(model, step)
        sums = trainer._stepper.sums
        assert [np.shares_memory(each, sums.total) for each in sums.total_by_name.values()] == [
            *(True, False) * 2
        ]
        return model.state_dict()

    monkeypatch.setattr("actorcomm.training.gradients.LARGE_BYTES", 100)
    torch.testing.assert_close(
        simulate(train, 3, restarts=0).values[0], simulate(train, 1).values[0]
    )
