"""A model in each form of parallelism, and the same model in one process."""

import math
from functools import cache, partial

import torch
from torch import nn
from torch.nn import functional

from actorcomm.cli.bench.train.gpt import GPT
from actorcomm.torch import parallel
from actorcomm.torch.parallel import ColumnLinear, Mesh, RowLinear, SplitEmbedding
from actorcomm.torch.parallel.placement import placement_of

STEPS, WORDS, IGNORED = 20, 11, -100
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)
same = partial(torch.testing.assert_close, rtol=0, atol=0)


def noise(seed, *shape):
    """Simulated ranks share the global generator, so they leave it alone while others run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def seeded(make):
    torch.manual_seed(0)
    model = make().double()
    with torch.no_grad():
        for each in model.parameters():  # Some biases start at 0, which would hide a mistake.
            each += torch.randn_like(each) / 10
    return model


def words(step):
    """7 samples, of a length that changes. Two of them have no targets."""
    x, y = noise(step, 2, 7, (5, 9, 4)[step % 3], WORDS).argmax(-1)
    y = y.masked_fill(noise(step, *y.shape) > 0.5, IGNORED)
    y[3:5] = IGNORED
    return x, y


def word_loss(scores, y):
    return functional.cross_entropy(scores.mT, y)


def count_words(y):
    return (y != IGNORED).sum()


def part_of(whole, cut):
    if cut is None or whole is None:
        return whole
    assert whole.shape[cut.dim] == cut.length
    return torch.cat([whole.narrow(cut.dim, r.start, len(r)) for r in cut.stretches], cut.dim)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters(remove_duplicate=False)}


def check_gradients(model, whole):
    for name, each in model.named_parameters():
        expected = whole.get_parameter(name).grad
        expected = None if expected is None else expected.to_dense()
        found = None if each.grad is None else each.grad.to_dense()
        close(found, part_of(expected, placement_of(each).cut), msg=lambda m, n=name: f"{n}: {m}")


class Form:
    """`whole_loss` is the sum of the ranks' losses if they differ, and otherwise that of each."""

    def __init__(self, **sizes):
        self.sizes, self.ranks = sizes, math.prod(sizes.values())

    def build(self, comm):
        mesh = Mesh(comm, **self.sizes)
        return mesh, self.divide(seeded(self.whole), mesh)

    def whole_loss(self, model, step):
        x, y = words(step)
        return word_loss(model(x), y)

    def loss(self, model, mesh, step):
        return self.whole_loss(model, step)

    def finish_backward(self, model, mesh, loss):
        return loss

    def take(self, model, mesh, step):
        model.zero_grad()
        (loss := self.loss(model, mesh, step)).backward()
        return self.finish_backward(model, mesh, loss.item())

    def train(self, comm):
        mesh, model = self.build(comm)
        placements = {n: placement_of(p) for n, p in model.named_parameters(remove_duplicate=False)}
        return *_descend(model, partial(self.take, model, mesh)), placements

    @cache  # noqa: B019
    def alone(self):
        def take(step):
            model.zero_grad()
            (loss := self.whole_loss(model, step)).backward()
            return loss.item()

        return _descend(model := seeded(self.whole), take)

    def check(self, outcomes):
        """Each is what `train` has given on a rank."""
        their_losses, their_gradients, their_weights = self.alone()
        copies = {}
        for losses, history, weights, placements in outcomes:
            close(*(torch.tensor(each, dtype=float) for each in (losses, their_losses)))
            assert losses == outcomes[0][0]
            for name, placement in placements.items():
                close(weights[name], part_of(their_weights[name], placement.cut))
                expected = [part_of(each[name], placement.cut) for each in their_gradients]
                close([each[name] for each in history], expected)
                key = placement.tied_to or name, placement.cut
                same(weights[name], copies.setdefault(key, weights[name]))
        assert {name for *_, placements in outcomes for name in placements} == {*their_weights}


def _descend(model, take):
    """Plain SGD, which unlike Adam shows a gradient's scale."""
    losses, history = [], []
    for step in range(STEPS):
        losses.append(take(step))
        history.append(gradients(model))
        for each in model.parameters():
            if each.grad is not None:
                each.data -= 0.1 * each.grad
    return losses, history, model.state_dict()


MLP = {"mlp.1": ColumnLinear, "mlp.3": RowLinear}
HEADS = partial(
    parallel.split_heads, heads=5, columns={"to_heads.1": 3}, row="from_heads", counts=["heads"]
)


class Tensor(Form):
    def whole(self):
        model = GPT(context=9, width=10, layers=1, heads=5)
        model.blocks[0].mlp[1].bias.requires_grad_(False)
        return model

    def divide(self, model, mesh):
        plan = {"tokens": SplitEmbedding, "scores": partial(ColumnLinear, join=True)}
        plan |= {"blocks.*": HEADS} | {f"blocks.*.{name}": make for name, make in MLP.items()}
        return parallel.split_layers(model, mesh, plan)


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 4)

    def forward(self, x):
        h = self.words(x)
        return h, {"skip": h, "is_odd": x % 2 == 1, "unused": h * 2, "gain": 0.5}


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
        self.unused = nn.Parameter(torch.ones(2))
        self.mlp[0].bias.requires_grad_(False)

    def forward(self, pair):
        h, rest = pair
        return h + self.mlp(h) + rest["gain"] * rest["skip"] * rest["is_odd"][..., None], rest


class Score(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0])


class Stages(Form):
    def __init__(self, schedule, **sizes):
        super().__init__(**sizes)
        self.schedule = schedule

    def whole(self):
        model = nn.Sequential(Embed(), Mix(), Mix(), Mix(), Score(4, WORDS))
        model[4].weight = model[0].words.weight
        model[3].mlp[3].bias = model[1].mlp[3].bias = model[2].mlp[3].bias
        return model

    def divide(self, model, mesh):
        sizes = {2: [1, 4], 3: [2, 1, 2]}[mesh.pipeline.size]
        options = {"chunks": 3, "schedule": self.schedule, "sizes": sizes, "weight": count_words}
        pipe = parallel.Pipeline(model, mesh, word_loss, **options)
        return parallel.split_layers(pipe, mesh, {f"*.{name}": make for name, make in MLP.items()})

    def loss(self, model, mesh, step):
        return model(*words(step))


def make_expert():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


class Mixture(nn.Module):
    """Token by token, in one process."""

    def __init__(self, count, top_k, capacity_factor):
        super().__init__()
        self.router = nn.Linear(4, count, bias=False)
        self.experts = nn.ModuleList(make_expert() for _ in range(count))
        self.top_k, self.capacity_factor = top_k, capacity_factor

    def forward(self, x):
        count, chances = len(self.experts), self.router(x).softmax(1)
        capacity = math.ceil(self.top_k * (self.capacity_factor or count) * len(x) / count)
        ranking, asked = chances.argsort(1, descending=True).tolist(), [0] * count
        is_kept = torch.zeros_like(chances)
        for choice in range(self.top_k):
            for token, order in enumerate(ranking):
                asked[order[choice]] += 1
                is_kept[token, order[choice]] = asked[order[choice]] <= capacity
        gates = chances * is_kept
        if self.top_k > 1:
            gates = gates / gates.sum(1, keepdim=True).clamp(min=1e-100)
        shares = torch.tensor(asked, dtype=float) / max(sum(asked), 1)
        self.balance_loss = count * (shares * chances.sum(0) / max(len(x), 1)).sum()
        self.dropped = sum(asked) - is_kept.sum().item()
        return sum(gates[:, [n]] * expert(x) for n, expert in enumerate(self.experts))

    def divide(self, mesh, sizes=None):
        options = {"top_k": self.top_k, "capacity_factor": self.capacity_factor, "sizes": sizes}
        mixture = parallel.MixtureOfExperts(4, self.experts, mesh, **options)
        mixture.router = self.router
        return mixture


class Experts(Form):
    def __init__(self, top_k, capacity_factor, held, **sizes):
        super().__init__(**sizes)
        self.options, self.held = (4, top_k, capacity_factor), held

    def whole(self):
        return nn.Sequential(Mixture(*self.options), nn.Linear(4, 4), Mixture(*self.options))

    def divide(self, model, mesh):
        model[0], model[2] = model[0].divide(mesh, self.held), model[2].divide(mesh)
        plan = {"*.experts.*.0": ColumnLinear, "*.experts.*.2": RowLinear}
        return parallel.split_layers(model, mesh, plan)

    def whole_loss(self, model, step):
        return sum(self._loss_of(index, model, step) for index in range(self.sizes["expert"]))

    def loss(self, model, mesh, step):
        return self._loss_of(mesh.expert.index, model, step)

    def finish_backward(self, model, mesh, loss):
        """What a trainer does for the parameters that all expert ranks have."""
        shared = [each.grad for each in model.parameters() if not placement_of(each).is_experts]
        sums = mesh.expert.group.all_reduce([loss, *shared])
        loss, *sums = mesh.expert._finish(sums, lambda: [loss, *shared])
        for gradient, total in zip(shared, sums, strict=True):
            gradient.copy_(total)
        return loss

    def _loss_of(self, index, model, step):
        x, y = noise(3 * step + index, 2, (9, 0, 4)[(step + index) % 3], 4)
        error = (model(x) - y).square().sum() / 20
        return error + 0.1 * (model[0].balance_loss + model[2].balance_loss)


FORMS = {
    "tensor": Tensor(tensor=3),
    "1f1b": Stages("1f1b", pipeline=3),
    "gpipe": Stages("gpipe", pipeline=3),
    "top 2 with a capacity": Experts(2, 0.75, [3, 0, 1], expert=3),
    "top 1": Experts(1, None, [1, 1, 2], expert=3),
    "pipeline x tensor": Stages("1f1b", pipeline=2, tensor=2),
    "expert x tensor": Experts(2, None, [4, 0], expert=2, tensor=2),
}
