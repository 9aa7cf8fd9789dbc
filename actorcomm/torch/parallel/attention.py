"""Attention of which each tensor rank computes some heads."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from actorcomm.errors import InvalidArgument, require_count
from actorcomm.torch.parallel import collectives
from actorcomm.torch.parallel.layers import ColumnLinear, RowLinear, SplitLayer
from actorcomm.torch.parallel.mesh import Axis, Mesh, check_mesh
from actorcomm.torch.parallel.shares import even_sizes, stretch_of


def split_heads(
    module: Any,
    mesh: Mesh,
    *,
    heads: int,
    columns: Mapping[str, int | Sequence[int]],
    row: str,
    counts: Sequence[str] = (),
    inside: Sequence[str] = (),
) -> Any:
    """Split an attention module of any class in place, and return it.

    `columns` names its projections to the heads, each with its `fused`, and `row` the one back.
    Where queries share keys, `heads` counts the keys'. `counts` names its attributes that must
    shrink with the heads. `inside` names layers that each head passes through, such as a norm of
    the queries: they stay whole, and their gradients are summed.
    """
    axis = check_mesh(mesh).tensor
    if require_count("heads", heads, 1) < axis.size:
        raise InvalidArgument(
            f"{heads} heads are too few for {axis.size} tensor ranks, since a module's own code "
            "cannot be expected to work without any. Use fewer ranks, or leave it whole."
        )
    if not isinstance(columns, Mapping) or isinstance(counts, str) or isinstance(inside, str):
        raise InvalidArgument('columns must be a dict such as {"qkv": 3}; counts and inside, lists')
    layers = dict(module.named_modules())
    for name in (*columns, row, *inside):
        if not name or name not in layers:
            known = ", ".join(filter(None, layers))
            raise InvalidArgument(f"{type(module).__name__} has no layer {name!r}; it has {known}")
    for name in counts:
        if type(count := getattr(module, name, None)) is not int or count % heads:
            raise InvalidArgument(
                f"counts must name attributes that are multiples of the {heads} heads; "
                f"{type(module).__name__}.{name} is {count!r}"
            )
    for name, fused in columns.items():
        module.set_submodule(name, ColumnLinear(layers[name], mesh, heads=heads, fused=fused))
    module.set_submodule(row, RowLinear(layers[row], mesh, heads=heads))
    own = even_sizes(heads, axis.size)[axis.index]
    for name in counts:
        setattr(module, name, getattr(module, name) // heads * own)
    for name in inside:
        layers[name].forward = partial(_forward_on_parts, layers[name], layers[name].forward, axis)
    return module


def _forward_on_parts(layer: Any, forward: Any, axis: Axis, *arguments: Any, **options: Any) -> Any:
    slots = [
        (module._parameters, name, parameter)
        for module in layer.modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
    try:
        for holder, name, parameter in slots:
            holder[name] = collectives.all_reduce_backward(parameter, axis)
        return forward(*arguments, **options)
    finally:
        for holder, name, parameter in slots:
            holder[name] = parameter


class SplitAttention(SplitLayer):
    """An nn.MultiheadAttention, with the same arguments and results. A rank may have no head."""

    def __init__(self, layer: Any, mesh: Mesh) -> None:
        super().__init__(layer, mesh, nn.MultiheadAttention)
        kept = ("embed_dim", "num_heads", "head_dim", "batch_first", "dropout", "add_zero_attn")
        for name in (*kept, "_qkv_same_embed_dim"):  # torch's transformer layers read them.
            setattr(self, name, getattr(layer, name))
        self._counts = self._sizes(self.num_heads, None)
        self._own = stretch_of(self._counts, self._axis.index)
        sizes = self._sizes(self.embed_dim, self.num_heads)
        for name, dim, fused in (
            ("in_proj_weight", 0, 3),
            *((f"{letter}_proj_weight", 0, 1) for letter in "qkv"),
            ("in_proj_bias", 0, 3),
            *((f"bias_{letter}", 2, 1) for letter in "kv"),
        ):
            self.register_parameter(name, self._cut(getattr(layer, name), dim, [sizes] * fused))
        self.out_proj = RowLinear(layer.out_proj, mesh, heads=self.num_heads)

    def extra_repr(self) -> str:
        return f"{self.num_heads} heads, here {self._own}"

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        if is_causal and attn_mask is None:
            raise InvalidArgument("is_causal only says that attn_mask is causal; pass that too")
        is_batched = query.ndim == 3
        q, k, v = self._project(query, key, value)
        length = key.shape[int(is_batched and self.batch_first)]
        mask = self._mask(attn_mask, key_padding_mask, q, k.shape[2] - length)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights or not self._own:  # The fused kernels need a head.
            scores = q @ k.mT / math.sqrt(self.head_dim)
            chances = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(chances, dropout)
            attended = weights @ v
        else:
            is_causal = is_causal and key_padding_mask is None and k.shape[2] == length
            attended = functional.scaled_dot_product_attention(
                q, k, v, None if is_causal else mask, dropout, is_causal
            )
        y = self.out_proj(attended.transpose(1, 2).flatten(2))
        y = y[0] if not is_batched else y if self.batch_first else y.transpose(0, 1)
        if not need_weights:
            return y, None
        assert weights is not None
        if average_attn_weights:
            weights = collectives.all_reduce_forward(weights.sum(1), self._axis) / self.num_heads
        else:
            weights = collectives.join(weights, self._axis, 1, sizes=self._counts)
        return y, weights if is_batched else weights[0]

    def _project(self, *inputs: Any) -> list[Any]:
        """Queries, keys and values, each by (sample, own head, place, feature)."""
        distinct = {id(x): x for x in inputs}  # so that self-attention sums its gradient once
        own = {key: collectives.all_reduce_backward(x, self._axis) for key, x in distinct.items()}
        widths = [len(self._own) * self.head_dim] * 3
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        if self.in_proj_weight is not None:
            weights = self.in_proj_weight.split(widths)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.split(widths)
        extras, projected = (None, self.bias_k, self.bias_v), list[Any]()
        for x, weight, bias, extra in zip(inputs, weights, biases, extras, strict=True):
            y = functional.linear(own[id(x)], weight, bias)
            y = y[None] if y.ndim == 2 else y if self.batch_first else y.transpose(0, 1)
            if extra is not None:
                y = torch.cat([y, extra.to(y.dtype).expand(len(y), -1, -1)], 1)
            if self.add_zero_attn and projected:
                y = functional.pad(y, (0, 0, 0, 1))
            projected.append(y.unflatten(-1, (len(self._own), self.head_dim)).transpose(1, 2))
        return projected

    def _mask(self, by_query: Any, by_sample: Any, q: Any, added_keys: int) -> Any:
        """What is added to the scores of this rank's heads."""
        terms = []
        if by_query is not None:
            term = self._additive(by_query, q)
            if term.ndim == 3:
                term = term.unflatten(0, (-1, self.num_heads))[:, self._own.start : self._own.stop]
            terms.append(term)
        if by_sample is not None:
            terms.append(self._additive(by_sample, q).reshape(len(q), 1, 1, -1))
        return functional.pad(sum(terms), (0, added_keys)) if terms else None

    def _additive(self, mask: Any, q: Any) -> Any:
        if mask.dtype is torch.bool:
            return q.new_zeros(mask.shape).masked_fill(mask, -math.inf)
        return collectives.all_reduce_backward(mask, self._axis).to(q.dtype)  # It may be learned.
