import math
from functools import partial

import pytest
import torch
from torch import nn

import actorcomm as ac
from actorcomm.testing import simulate
from actorcomm.torch.parallel import Mesh, MixtureOfExperts
from actorcomm.torch.parallel.placement import placement_of
from tests.torch.parallel.forms import (
    Mixture,
    check_gradients,
    close,
    make_expert,
    noise,
    same,
    seeded,
)


@pytest.mark.parametrize("choices", [(0, 0), (3, 1)])
def test_experts_that_get_no_token_hold_nobody_up(choices):
    def make():
        (mixture := Mixture(4, 1, None)).router.weight.data = 3 * torch.eye(4)
        return mixture

    batches = [noise(n, 3, 4) / 10 + torch.eye(4)[choice] for n, choice in enumerate(choices)]
    whole = seeded(make)
    whole(torch.cat(batches)).square().sum().backward()
    assert [n for n in range(4) if whole.experts[n][0].bias.grad.any()] == sorted({*choices})

    def run(comm):
        mixture = seeded(make).divide(Mesh(comm, expert=2))
        mixture(batches[comm.rank][None]).square().sum().backward()
        mixture.router.weight.grad = comm.all_reduce(mixture.router.weight.grad).wait()
        check_gradients(mixture, whole)
        return [name for name, each in mixture.named_parameters() if placement_of(each).is_experts]

    names = simulate(run, 2).values
    assert names[0] + names[1] == [name for name in whole.state_dict() if "router" not in name]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_weightless_rank_adds_nothing_to_any_expert(ranks):
    """Nor do the gradients depend on how many ranks hold the experts."""
    make = partial(Mixture, 4, 2, None)
    whole = seeded(make)
    whole(noise(0, 6, 4)).square().sum().backward()
    shares = [noise(0, 6, 4)[:4], noise(1, 5, 4), noise(0, 6, 4)[4:]]

    def run(comm):
        mesh = Mesh(comm, expert=ranks)
        mixture = seeded(make).divide(mesh)
        for number in range(comm.rank, 3, ranks):
            with mesh._guarding():
                loss = mixture(shares[number]).square().sum()
                mesh._is_weightless = number == 1
                (loss * (math.nan if number == 1 else 1)).backward()
        check_gradients(mixture.experts, whole.experts)

    simulate(run, ranks)


def test_capacity_and_the_balance_loss(comm):
    mixture = MixtureOfExperts(4, [nn.Identity] * 4, Mesh(comm), top_k=1, capacity_factor=1.0)
    mixture.router = nn.Identity()
    x = 50 * torch.eye(4)
    close(mixture(x), x)
    assert (mixture.balance_loss.item(), mixture.dropped) == (1, 0)
    crowd = x[[2] * 5]
    close(mixture(crowd), crowd * torch.tensor([1, 1, 0, 0, 0])[:, None])
    assert (mixture.balance_loss.item(), mixture.dropped) == (4, 3)
    assert mixture(x[:0]).shape == (0, 4)
    assert (mixture.balance_loss.item(), mixture.dropped) == (0, 0)


def test_a_rank_builds_only_its_experts_and_they_are_those_of_one_process():
    def run(comm):
        torch.manual_seed(0)
        return MixtureOfExperts(4, [make_expert] * 4, Mesh(comm, expert=comm.size)).state_dict()

    whole, parts = simulate(run, 1).values[0], simulate(run, 3).values
    assert [len(each) for each in parts.values()] == [9, 5, 5]
    for part in parts.values():
        same(part, {name: whole[name] for name in part})
    assert not whole["experts.0.0.weight"].equal(whole["experts.2.0.weight"])


def test_bad_mixtures_are_refused(comm):
    make = partial(MixtureOfExperts, width=4, experts=[make_expert] * 2, mesh=Mesh(comm))
    for words, options in {
        "at most the 2 experts": {"top_k": 3},
        "capacity_factor": {"capacity_factor": 0},
        "add up to 2": {"sizes": [3]},
        "0 and 1 share a parameter": {"experts": [make_expert()] * 2},
        "mesh must be": {"mesh": comm},
    }.items():
        with pytest.raises(ac.InvalidArgument, match=words):
            make(**options)
    with pytest.raises(ac.InvalidArgument, match="width 4"):
        make()(torch.ones(2, 8))
    with pytest.raises(ac.InvalidArgument, match="expert 0 must keep"):
        make(experts=[partial(nn.Linear, 4, 3)] * 2)(torch.ones(2, 4))
