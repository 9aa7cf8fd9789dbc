"""Each form equals torch in one process, and a death inside it ends cleanly."""

import contextlib
import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import actorcomm as ac
from actorcomm.testing import Kill, inject, now, simulate, sleep
from actorcomm.torch import parallel
from tests.jobs import die
from tests.torch.parallel.forms import FORMS, gradients, noise, same, seeded

ON_THREE = [name for name, form in FORMS.items() if form.ranks == 3]


@pytest.mark.parametrize("name", [name for name in FORMS if name not in ON_THREE])
def test_combined_forms_equal_torch(name):
    FORMS[name].check([*simulate(FORMS[name].train, [2, 2]).values.values()])


def draw_in_tensor_ranks(mesh):
    """Masks inside a region of widths 64, 63 and 63, and after it."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 190), nn.Dropout(), nn.Linear(190, 64)))
    parallel.split_layers(model, mesh, {"0": parallel.ColumnLinear, "2": parallel.RowLinear})
    inner, outer, found = [], [], []
    model[1].register_forward_hook(lambda _, __, y: inner.append(y[0, :63].eq(0).tolist()))
    for run in (model, partial(checkpoint, model, use_reentrant=False)):
        torch.manual_seed(5)
        model.zero_grad()
        outputs = [nn.functional.dropout(run(noise(0, 1, 4))) for _ in range(2)]
        sum(outputs).square().sum().backward()
        outer += [y[0].eq(0).tolist() for y in outputs]
        found.append(gradients(model))
    same(*found)
    after_own_input = model[1:](torch.ones(1, len(model[0].bias), dtype=float))
    return inner[:2], [*outer[:2], nn.functional.dropout(after_own_input).eq(0).tolist()]


def draw_in_stages(mesh):
    layers, masks = [nn.Sequential(nn.Dropout(), nn.Linear(64, 64)) for _ in range(3)], []
    for layer in layers:
        layer[0].register_forward_hook(lambda _, __, y: masks.append(y[0].eq(0).tolist()))
    pipe = parallel.Pipeline(layers, mesh, nn.MSELoss(), chunks=2)
    for seed in (5, None, 5):
        if seed is not None:
            torch.manual_seed(seed)
        pipe(torch.ones(2, 64), torch.ones(2, 64))
    assert masks[:2] == masks[4:]
    return masks[:4]


def all_forms(comm):
    outcomes = {name: FORMS[name].train(comm) for name in ON_THREE}
    inner, outer = draw_in_tensor_ranks(parallel.Mesh(comm, tensor=3))
    masks = inner + draw_in_stages(parallel.Mesh(comm, pipeline=3))
    everything = comm.all_gather_list((masks, outer)).wait()
    assert len({str(mask) for masks, _ in everything for mask in masks}) == 3 * 6
    assert all(theirs == outer for _, theirs in everything)
    assert outer[0] != outer[1]

    mesh, model = FORMS["1f1b"].build(comm)
    Path(f"{comm.rank}.outcomes").write_bytes(pickle.dumps(outcomes))
    if comm.rank == 1:
        model.get_parameter("2.mlp.1.weight").register_hook(lambda _: die())
    with pytest.raises(ac.MembershipChanged, match="rank 1 was killed"):
        FORMS["1f1b"].take(model, mesh, 0)


def test_all_forms_equal_torch_on_real_ranks_and_draw_their_own_masks(jobs):
    job = jobs.start(all_forms, 3, restarts=0)
    job.exit_code()
    assert [*job.returned()] == [0, 2], job.output
    assert "Warning" not in job.output
    outcomes = [pickle.loads((job.folder / f"{rank}.outcomes").read_bytes()) for rank in range(3)]
    for name in ON_THREE:
        FORMS[name].check([each[name] for each in outcomes])


DEATHS = [
    ("tensor", "shrink", False),
    ("tensor", "raise", True),
    ("1f1b", "raise", False),
    ("1f1b", "shrink", True),
    ("top 1", "raise", False),
    ("top 1", "shrink", True),
    ("pipeline x tensor", "shrink", False),
    ("pipeline x tensor", "shrink", True),
]


@pytest.mark.parametrize(("name", "on_failure", "is_guarded"), DEATHS)
def test_a_death_never_gives_a_wrong_result(name, on_failure, is_guarded):
    form, seed = FORMS[name], DEATHS.index((name, on_failure, is_guarded))
    victim = seed % form.ranks

    def attempt(mesh, model):
        """The gradients, or None if the pass knows that it has failed."""
        if is_guarded:
            with mesh._guarding():
                model.zero_grad()
                form.loss(model, mesh, 0).backward()
            return None if mesh._is_void else gradients(model)
        with contextlib.suppress(ac.MembershipChanged):
            model.zero_grad()
            form.loss(model, mesh, 0).backward()
            return gradients(model)

    def run(comm):
        mesh, model = form.build(comm)
        if comm.joined_late:
            sleep(1)
        else:
            comm.sync({}).wait()
            started, right = now(), attempt(mesh, model)
            if comm.rank == victim:  # somewhere in the first half of the next pass
                inject(Kill(victim, at=now() + (now() - started) * (seed % 5 + 1) / 12))
            assert attempt(mesh, model) is None
            with pytest.raises(ac.MembershipChanged):  # The whole job knows, even if it shrinks.
                comm.barrier().wait()
            comm.sync({}).wait()
            assert victim not in comm.members
            assert attempt(mesh, model) is None
            sleep(2)
        comm.sync({}).wait()
        again = attempt(mesh, model)
        assert again is not None
        if not comm.joined_late:
            torch.testing.assert_close(again, right, rtol=1e-12, atol=1e-12)
        return comm.joined_late

    result = simulate(run, form.ranks, seed=seed, on_failure=on_failure)
    assert result.values == {rank: rank == victim for rank in range(form.ranks)}


@pytest.mark.parametrize("name", ["tensor", "1f1b", "top 1"])
def test_a_copy_and_autocast_work(name):
    form = FORMS[name]

    def run(comm):
        mesh, model = form.build(comm)
        exact = form.loss(model, mesh, 1)
        twin = copy.deepcopy(model)
        same(form.loss(twin, mesh, 1), exact)
        model.float().register_forward_pre_hook(
            lambda _, batch: tuple(x.float() if x.is_floating_point() else x for x in batch)
        )
        with torch.autocast("cpu", torch.bfloat16):
            loss = form.loss(model, mesh, 1)
        loss.backward()
        assert loss.item() == pytest.approx(exact.item(), rel=0.1)
        found = [each.grad for each in model.parameters() if each.grad is not None]
        assert all(each.dtype is torch.float32 and each.isfinite().all() for each in found)
        return len(found)

    assert all(simulate(run, 3).values.values())
