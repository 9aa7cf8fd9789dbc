import copy
from functools import partial

import pytest
import torch
from torch import nn

import actorcomm as ac
from actorcomm.testing import simulate
from actorcomm.torch.parallel import (
    ColumnLinear,
    Mesh,
    RowLinear,
    SplitAttention,
    SplitEmbedding,
    split_heads,
    split_layers,
)
from tests.torch.parallel.forms import check_gradients, close, noise, seeded


class Conv1D(nn.Module):
    """It has the layout of Hugging Face's, whose import takes seconds."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight, self.bias = nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


class Grouped(nn.Module):
    """Two query heads for each of 4 keys, from one projection, and one norm for all queries."""

    def __init__(self):
        super().__init__()
        self.width = 12
        self.qkv, self.norm, self.out = Conv1D(48, 4), nn.LayerNorm(3), Conv1D(4, 24)

    def forward(self, x):
        parts = self.qkv(x).split([2 * self.width, self.width, self.width], -1)
        q, k, v = (each.unflatten(-1, (-1, 3)).transpose(1, 2) for each in parts)
        attended = nn.functional.scaled_dot_product_attention(self.norm(q), k, v, enable_gqa=True)
        return self.out(attended.transpose(1, 2).flatten(2))


def mlp(width, linear=nn.Linear):
    return lambda: nn.Sequential(linear(4, width), nn.Tanh(), linear(width, 2), nn.ReLU(True))


def attention(heads=4, **options):
    return partial(nn.MultiheadAttention, 4, heads, **options)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 5, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


def pair(model, mesh):
    return split_layers(model, mesh, {"0": ColumnLinear, "2": RowLinear})


def named(*names):
    makers = {"self_attn": SplitAttention, "linear1": ColumnLinear, "linear2": RowLinear}
    return partial(split_layers, plan={f"layers.*.{name}": makers[name] for name in names})


X, OTHER, WIDE = noise(0, 2, 3, 4), noise(1, 2, 5, 4), noise(2, 2, 5, 6)
INDICES = torch.tensor([[0, 1, 1], [3, 3, 4]])
CAUSAL, PADDING = torch.ones(3, 3).triu(1).bool(), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
GROUPS = {"heads": 4, "columns": {"qkv": [24, 12, 12]}, "row": "out", "counts": ["width"]}
CASES = {
    "4 to 7 to 2": (mlp(7), pair, [X], {}),
    "an empty share": (mlp(2), pair, [X], {}),
    "no samples": (mlp(7), pair, [X[:0]], {}),
    "Conv1D": (mlp(7, lambda nx, nf: Conv1D(nf, nx)), pair, [X], {}),
    "fused, joined": (
        partial(nn.Linear, 4, 12),
        partial(ColumnLinear, heads=2, fused=[8, 4], join=True),
        [X],
        {},
    ),
    "a whole input": (partial(nn.Linear, 4, 2, False), partial(RowLinear, split=True), [X], {}),
    "padding": (partial(nn.Embedding, 5, 2, -2, sparse=True), SplitEmbedding, [INDICES], {}),
    "norms": (partial(nn.Embedding, 5, 2, None, 0.5, 2, True), SplitEmbedding, [INDICES], {}),
    "two words": (partial(nn.Embedding, 2, 3), SplitEmbedding, [INDICES % 2], {}),
    "grouped queries": (Grouped, partial(split_heads, inside=["norm"], **GROUPS), [X], {}),
    "attention": (attention(), SplitAttention, [X, X, X], {"attn_mask": noise(3, 12, 2, 2)}),
    "no head": (attention(2), SplitAttention, [X[0], X[1], X[1]], {"average_attn_weights": False}),
    "causal": (
        attention(2, batch_first=True, bias=False),
        SplitAttention,
        [X, X, X],
        {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False},
    ),
    "extra keys": (
        attention(batch_first=True, add_bias_kv=True, add_zero_attn=True),
        SplitAttention,
        [X, X, X],
        {"attn_mask": CAUSAL, "key_padding_mask": PADDING, "need_weights": False},
    ),
    "across": (attention(batch_first=True, vdim=6), SplitAttention, [X, OTHER, WIDE], {}),
    "an encoder": (
        encoder,
        named("self_attn", "linear1", "linear2"),
        [X],
        {"src_key_padding_mask": PADDING},
    ),
}


def differentiate(model, inputs, options):
    """The outputs, and the gradients of the arguments."""
    tensors = {id(x): x for x in (*inputs, *options.values()) if torch.is_tensor(x)}
    own = {key: x.clone().requires_grad_(x.is_floating_point()) for key, x in tensors.items()}
    outputs = model(
        *(own[id(x)] for x in inputs), **{n: own.get(id(x), x) for n, x in options.items()}
    )
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y is not None]
    sum((y * noise(7, *y.shape)).sum() for y in outputs).backward()
    return outputs, [x.grad for x in own.values()]


@pytest.mark.parametrize("name", CASES)
def test_a_split_layer_equals_the_whole(name):
    make, divide, inputs, options = CASES[name]
    expected = differentiate(whole := seeded(make), inputs, options)

    def run(comm):
        model = divide(seeded(make), Mesh(comm, tensor=3))
        assert [*model.state_dict()] == [*whole.state_dict()]
        close(differentiate(model, inputs, options), expected)
        check_gradients(model, whole)
        return sum(each.numel() for each in model.parameters())

    assert max(simulate(run, 3).values.values()) < sum(map(torch.numel, whole.parameters()))


def test_the_bias_of_a_row_layer_is_added_once():
    def run(comm):
        model = nn.Sequential(nn.Linear(4, 7), nn.Identity(), nn.Linear(7, 2))
        for each in model.parameters():
            nn.init.zeros_(each)
        model[2].bias.data = torch.tensor([10.0, 20.0])
        return pair(model, Mesh(comm, tensor=3))(torch.ones(4)).tolist()

    assert simulate(run, 3).values == {rank: [10, 20] for rank in range(3)}


def test_torchs_fast_paths_for_inference_do_not_take_a_part_for_the_whole():
    def run(comm):
        mesh, whole = Mesh(comm, tensor=3), seeded(encoder)
        for names in (["self_attn"], ["linear1", "linear2"]):
            model = named(*names)(copy.deepcopy(whole), mesh).eval()
            expected = whole(X, src_key_padding_mask=PADDING)
            with torch.no_grad():
                close(model(X, src_key_padding_mask=PADDING), expected)

    simulate(run, 3)


def test_bad_plans_and_inputs_are_refused():
    class Scaled(nn.Embedding):
        def forward(self, x):
            return 2 * super().forward(x)

    def build():
        layers = {"words": nn.Embedding(7, 4), "out": nn.Linear(4, 7), "own": Grouped()}
        layers |= {"scaled": Scaled(2, 2), "later": nn.Linear(2, 2, device="meta")}
        layers["out"].weight = layers["words"].weight
        return nn.ModuleDict(layers)

    def run(comm):
        mesh = Mesh(comm, tensor=3)
        for words, plan in {
            r"no layer matches 'qkv'.*own\.qkv": {"qkv": ColumnLinear},
            "out matches both": {"out": ColumnLinear, "ou*": RowLinear},
            "plan must be a dict": {"out": "column"},
            "words: ColumnLinear is made from an nn.Linear": {"words": ColumnLinear},
            "out.weight is tied": {"words": SplitEmbedding},
            "split in another way": {"words": SplitEmbedding, "out": RowLinear},
            "forward, hooks": {"scaled": SplitEmbedding},
            "meta device": {"later": ColumnLinear},
            "heads must divide": {"out": partial(ColumnLinear, heads=2)},
            "fused must divide": {"out": partial(ColumnLinear, fused=3)},
            "too few for 3": {"own": partial(split_heads, **GROUPS | {"heads": 2})},
            "no layer 'o'": {"own": partial(split_heads, **GROUPS | {"row": "o"})},
            "Grouped.n is None": {"own": partial(split_heads, **GROUPS | {"counts": ["n"]})},
        }.items():
            with pytest.raises(ac.InvalidArgument, match=words):
                split_layers(build(), mesh, plan)
        with pytest.raises(ac.InvalidArgument, match="split=True"):
            RowLinear(nn.Linear(4, 2), mesh)(torch.ones(4))
        with pytest.raises(ac.InvalidArgument, match="5 rows, and got the index 5"):
            SplitEmbedding(nn.Embedding(5, 2), mesh)(torch.tensor([0, 5]))

    simulate(run, 3)
