import itertools
import math
import random
import weakref
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import actorcomm as ac
from actorcomm.testing import Kill, Link, Network, inject, now, simulate, sleep
from actorcomm.torch.parallel import Mesh, Pipeline, balance_stages
from actorcomm.torch.parallel.placement import placement_of
from actorcomm.torch.parallel.schedules import SCHEDULES
from tests.torch.parallel.forms import (
    FORMS,
    IGNORED,
    check_gradients,
    close,
    gradients,
    noise,
    same,
    seeded,
    word_loss,
    words,
)

X, Y = noise(0, 8, 2), noise(1, 8, 2)


def linears():
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))


class Sleeper(nn.Linear):
    """It takes a second forward and two backward, and counts its activations that are alive."""

    def __init__(self):
        super().__init__(2, 2, dtype=float)
        self.alive, self.most = [], 0

    def forward(self, x):
        sleep(1)
        self.alive.append(weakref.ref(hidden := super().forward(x)))
        self.most = max(self.most, sum(each() is not None for each in self.alive))
        hidden.register_hook(lambda _: sleep(2))
        return hidden.sin()


@pytest.mark.parametrize(("schedule", "alive"), [("1f1b", [4, 3, 2, 1]), ("gpipe", [8] * 4)])
def test_the_bubble_and_the_live_activations_are_the_formulas(schedule, alive):
    def run(comm):
        mesh = Mesh(comm, pipeline=4)
        pipe = Pipeline([Sleeper] * 4, mesh, mse_loss, chunks=8, schedule=schedule)
        comm.barrier().wait()
        started = now()
        pipe(X, Y).backward()
        [layer] = pipe.children()
        assert not any(each() for each in layer.alive)
        return layer.most, 1 - 8 * 3 / (now() - started)

    network = Network(within=Link(1e-4, 1e9))
    most, idle = zip(*simulate(run, 4, network=network).values.values(), strict=True)
    assert [*most] == alive
    assert idle == pytest.approx([3 / 11] * 4, abs=1e-3)


class Trim(nn.Module):
    def forward(self, x):
        return x[:, : x.count_nonzero(1).max()]


class Pool(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_chunks_of_3_2_and_2_samples_have_the_lengths_5_9_and_4(schedule):
    def make():
        words = nn.Embedding(9, 3, padding_idx=0, sparse=True)
        layers = {"trim": Trim(), "words": words, "act": nn.ReLU(True), "pool": Pool(3, 2, False)}
        return nn.Sequential(OrderedDict(layers))

    lengths = torch.tensor([5, 1, 5, 9, 2, 4, 4])
    x = (noise(0, 7, 9, 8).argmax(2) + 1) * (torch.arange(9) < lengths[:, None])

    def run(comm):
        whole, model, seen = seeded(make), seeded(make), []
        whole.words.weight.data[0] = model.words.weight.data[0] = 0
        model.act.register_forward_hook(lambda _, __, y: seen.append(y.shape[:2]))
        options = {"chunks": 3, "schedule": schedule, "sizes": [2, 2]}
        pipe = Pipeline(model, Mesh(comm, pipeline=2), mse_loss, **options)
        close(loss := pipe(x, Y[:7]), expected := mse_loss(whole(x), Y[:7]))
        (loss + expected).backward()
        check_gradients(pipe, whole)
        return [*pipe.state_dict()], seen

    assert simulate(run, 2).values == {
        0: (["words.weight"], []),
        1: (["pool.weight"], [(3, 5), (2, 9), (2, 4)]),
    }


def test_gradients_come_only_in_backward_times_its_factor_and_without_the_loss_scale():
    form = FORMS["1f1b"]
    whole = seeded(form.whole)
    (3 * form.whole_loss(whole, 0) + form.whole_loss(whole, 1)).backward()

    def run(comm):
        mesh, pipe = form.build(comm)
        calls = []
        for each in filter(lambda each: each.requires_grad, pipe.parameters()):
            each.register_post_accumulate_grad_hook(calls.append)
        with mesh._guarding(loss_scale=1024):
            first, second = pipe(*words(0)), pipe(*words(1))
        assert not calls
        assert all(each is None for each in gradients(pipe).values())
        first *= 3
        (first + second).backward()
        check_gradients(pipe, whole)
        return {n: tie for n, p in pipe.named_parameters() if (tie := placement_of(p).tied_to)}

    assert simulate(run, 3).values == {
        0: {"0.words.weight": "0.words.weight", "1.mlp.3.bias": "1.mlp.3.bias"},
        1: {"2.mlp.3.bias": "1.mlp.3.bias"},
        2: {"3.mlp.3.bias": "1.mlp.3.bias", "4.weight": "0.words.weight"},
    }


def test_the_loss_scale_saves_gradients_that_half_precision_would_lose():
    def run(comm):
        mesh = Mesh(comm, pipeline=3)
        pipe = Pipeline(
            seeded(linears).half(), mesh, lambda y, _: y.float().mean() / 2**30, chunks=2
        )
        found = []
        for scale in (1, 2**30):
            with mesh._guarding(scale):
                (pipe(X.half(), Y) * scale).backward()
            found.append(all(each.any() for each in gradients(pipe).values()))
        return found

    assert simulate(run, 3).values == {rank: [False, True] for rank in range(3)}


def test_outputs_and_losses_without_gradients_and_batches_without_weight():
    form = FORMS["gpipe"]
    whole, (x, y) = seeded(form.whole), words(0)

    def run(comm):
        _, pipe = form.build(comm)
        for samples in (7, 1, 0):
            close(output := pipe(x[:samples]), whole(x[:samples]))
            assert not output.requires_grad
        with torch.no_grad():
            close(loss := pipe(x, y), word_loss(whole(x), y))
        assert not loss.requires_grad
        (loss := pipe(x, torch.full_like(y, IGNORED))).backward()
        assert loss.isnan()
        assert all(each is None for each in gradients(pipe).values())

    simulate(run, 3)


def test_a_stage_builds_only_its_layers_and_gets_the_weights_of_any_other_split():
    def run(comm):
        built = []

        def make(number):
            if not (layer := nn.Linear(2, 2, dtype=float)).weight.is_meta:
                built.append(number)
            return layer

        torch.manual_seed(0)
        layers = [partial(make, 0), nn.Tanh, nn.Tanh, partial(make, 3), partial(make, 4)]
        mesh, sizes = Mesh(comm, pipeline=comm.size), [1, 2, 2] if comm.size == 3 else None
        tied = {"4.weight": "0.weight"}
        pipe = Pipeline(layers, mesh, mse_loss, chunks=3, sizes=sizes, tied=tied)
        pipe(X, Y).backward()
        return built, pipe.state_dict(), gradients(pipe)

    [(_, weights, expected)] = simulate(run, 1).values.values()
    assert not weights["0.bias"].equal(weights["3.bias"])
    same(weights["0.weight"], weights["4.weight"])
    built, states, found = zip(*simulate(run, 3).values.values(), strict=True)
    assert built == ([0], [], [3, 4, 0])
    same(states[0] | states[2], weights)
    close(found[0] | found[2], expected)


def test_a_guarded_output_is_filler_once_its_shape_is_known():
    def run(comm):
        mesh = Mesh(comm, pipeline=3)
        known, new = (Pipeline(seeded(linears), mesh, mse_loss, chunks=2) for _ in range(2))
        known(X)
        comm.barrier().wait()
        if comm.rank == 2:
            inject(Kill(2))
        with mesh._guarding():
            same(known(X[:5]), torch.zeros(5, 2, dtype=float))
            with pytest.raises(ac.MembershipChanged, match="rank 2 was killed"):
                new(X)
        return mesh._is_void

    assert simulate(run, 3).values == {0: True, 1: True}


def test_stages_are_as_even_as_can_be():
    dice = random.Random(0)
    for _ in range(200):
        costs = [dice.choice([0, 1, 2, 5, 30]) for _ in range(dice.randint(1, 8))]
        stages = dice.randint(1, len(costs))

        def dearest(ends, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *ends, len(costs)]))

        sizes = balance_stages(costs, stages)
        assert (len(sizes), sum(sizes), min(sizes) > 0) == (stages, len(costs), True)
        best = min(map(dearest, itertools.combinations(range(1, len(costs)), stages - 1)))
        assert dearest(itertools.accumulate(sizes[:-1])) == best
    assert balance_stages([9, 1, 1, 1, 1], 3) == [1, 2, 2]
    assert balance_stages([partial(nn.Linear, 10**6, 10**6), *linears()], 2) == [1, 3]


def test_bad_pipelines_and_batches_are_refused():
    def run(comm):
        mesh = Mesh(comm, pipeline=3)
        make = partial(Pipeline, layers=seeded(linears), mesh=mesh, loss=mse_loss, chunks=2)
        for message, options in {
            "2 layers are too few for 3": {"layers": linears()[:2]},
            "must be an nn.Sequential": {"layers": nn.Linear(2, 2)},
            "must be a module, or a function": {"layers": [int] * 3},
            "must be finite": {"layers": [math.inf] * 3},
            "1f1b, gpipe": {"schedule": "zigzag"},
            "each of sizes": {"sizes": [2, 1, 0]},
            "tied must map": {"tied": {"7.weight": "0.weight"}},
            "cannot be tied": {"tied": {f"{n}.bias": "0.weight" for n in range(3)}},
            "would not be trained": {"loss": nn.Bilinear(2, 2, 1)},
            "expert ranks": {"mesh": Mesh(comm, expert=3)},
        }.items():
            with pytest.raises(ac.InvalidArgument, match=message):
                make(**options)
        with pytest.raises(ac.InvalidArgument, match="samples along axis 0"):
            make()(X, Y[:3])
        with pytest.raises(ac.InvalidArgument, match="no gradient"):
            make()(X.clone().requires_grad_(), Y)
        with pytest.raises(ac.InvalidArgument, match="one number"):
            make(mesh=Mesh(comm), loss=torch.sub)(X, Y)
        with pytest.raises(ac.Mismatch, match=r"stage 0 .*'4', '4'.*stage 1 .*'4', '3'"):
            make()(X[comm.rank :], Y[comm.rank :])
        close(make()(X), seeded(linears)(X))

    simulate(run, 3)
