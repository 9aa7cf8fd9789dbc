"""Linear layers and embeddings of which each tensor rank holds a part.

Each is made from a whole layer, whose parameters it takes over and cuts in place. So they keep
their names, their ties, and whether they are frozen.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from actorcomm.errors import InvalidArgument, require_count
from actorcomm.torch.parallel import collectives
from actorcomm.torch.parallel.mesh import Mesh, check_mesh
from actorcomm.torch.parallel.placement import Cut, mark, placement_of
from actorcomm.torch.parallel.shares import even_sizes, stretch_of


class SplitLayer(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, mesh: Mesh, kind: Any) -> None:
        super().__init__()
        self._axis = check_mesh(mesh).tensor
        _check_layer(layer, kind, type(self).__name__)
        self.training = layer.training
        # Without a hook, TransformerEncoderLayer in eval mode reads weights as if they were whole.
        self.register_forward_pre_hook(_do_nothing)

    def _sizes(self, width: int, heads: int | None) -> list[int]:
        if heads is None:
            return even_sizes(width, self._axis.size)
        if width % require_count("heads", heads, 1):
            raise InvalidArgument(f"heads must divide the width {width}; got {heads}")
        return [count * (width // heads) for count in even_sizes(heads, self._axis.size)]

    def _cut(self, parameter: Any, dim: int, blocks: Sequence[Sequence[int]]) -> Any:
        """Along `dim` it consists of `blocks`, each of which lists every rank's length."""
        if parameter is None:
            return None
        *starts, length = itertools.accumulate(map(sum, blocks), initial=0)
        own = (stretch_of(sizes, self._axis.index) for sizes in blocks)
        stretches = (range(at + r.start, at + r.stop) for at, r in zip(starts, own, strict=True))
        cut, earlier = Cut(dim, length, tuple(stretches)), placement_of(parameter).cut
        if earlier is None:
            parts = [parameter.data.narrow(dim, each.start, len(each)) for each in cut.stretches]
            parameter.grad, parameter.data = None, torch.cat(parts, dim)
            mark(parameter, cut=cut)
        elif earlier != cut:
            raise InvalidArgument(
                f"a tied weight is already split in another way: {earlier}, and now {cut}. "
                "The output layer that is tied to a SplitEmbedding must be a ColumnLinear."
            )
        return parameter


class _SplitLinear(SplitLayer):
    def __init__(self, layer: Any, mesh: Mesh) -> None:
        self._is_transposed = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
        super().__init__(layer, mesh, type(layer) if self._is_transposed else nn.Linear)
        shape = _whole_shape(layer.weight)
        self.out_features, self.in_features = shape[::-1] if self._is_transposed else shape

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, here {tuple(self.weight.shape)}"

    def _multiply(self, x: Any, bias: Any = None) -> Any:
        return functional.linear(x, self.weight.T if self._is_transposed else self.weight, bias)


class ColumnLinear(_SplitLinear):
    """Takes the whole input, and gives this rank's part of the output, or with `join` all of it.

    `layer` is an nn.Linear, or Hugging Face's Conv1D. One that is `fused` from several, such as
    queries, keys and values, gives a part of each: name their number, or their widths. With
    `heads`, each of them is cut only between that many equal pieces.
    """

    def __init__(
        self,
        layer: Any,
        mesh: Mesh,
        *,
        heads: int | None = None,
        fused: int | Sequence[int] = 1,
        join: bool = False,
    ) -> None:
        super().__init__(layer, mesh)
        self._blocks = [self._sizes(width, heads) for width in _widths(fused, self.out_features)]
        self._joins = join
        self.weight = self._cut(layer.weight, int(self._is_transposed), self._blocks)
        self.register_parameter("bias", self._cut(layer.bias, 0, self._blocks))

    def forward(self, x: Any) -> Any:
        y = self._multiply(collectives.all_reduce_backward(x, self._axis), self.bias)
        if not self._joins:
            return y
        by_rank = [*zip(*self._blocks, strict=True)]
        y = collectives.join(y, self._axis, -1, sizes=[*map(sum, by_rank)])
        if (count := len(self._blocks)) == 1:
            return y
        pieces = y.split([*itertools.chain(*by_rank)], -1)
        return torch.cat([piece for block in range(count) for piece in pieces[block::count]], -1)


class RowLinear(_SplitLinear):
    """Takes this rank's part of the input, or with `split` all of it, and gives the whole output.

    `heads` must be that of the ColumnLinear before it.
    """

    def __init__(
        self, layer: Any, mesh: Mesh, *, heads: int | None = None, split: bool = False
    ) -> None:
        super().__init__(layer, mesh)
        self._parts, self._splits = self._sizes(self.in_features, heads), split
        self.weight = self._cut(layer.weight, int(not self._is_transposed), [self._parts])
        self.register_parameter("bias", layer.bias)

    def forward(self, x: Any) -> Any:
        due = self.in_features if self._splits else self._parts[self._axis.index]
        if x.shape[-1] != due:
            raise InvalidArgument(
                f"this RowLinear takes {due} of {self.in_features} features, and got "
                f"{x.shape[-1]}. Make the layer before it a ColumnLinear with the same heads, or "
                "give it a whole input and split=True."
            )
        if self._splits:
            x = collectives.split(x, self._axis, -1, sizes=self._parts)
        y = collectives.all_reduce_forward(self._multiply(x), self._axis)
        return y if self.bias is None else y + self.bias.to(y.dtype)  # which autocast may have set


class SplitEmbedding(SplitLayer):
    """An nn.Embedding of which each rank holds some rows. All get the whole output."""

    def __init__(self, layer: Any, mesh: Mesh) -> None:
        super().__init__(layer, mesh, nn.Embedding)
        self.num_embeddings, self.embedding_dim = _whole_shape(layer.weight)
        self.padding_idx = padding = layer.padding_idx
        sizes = self._sizes(self.num_embeddings, None)
        self._rows = rows = stretch_of(sizes, self._axis.index)
        self.weight = self._cut(layer.weight, 0, [sizes])
        names = ("max_norm", "norm_type", "scale_grad_by_freq", "sparse")
        self._options = {name: getattr(layer, name) for name in names}
        if padding is not None and padding in rows:
            self._options["padding_idx"] = padding - rows.start

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, here {self._rows}"

    def forward(self, indices: Any) -> Any:
        if (is_outside := (indices < 0) | (indices >= self.num_embeddings)).any():
            raise InvalidArgument(
                f"the embedding has {self.num_embeddings} rows, and got the index "
                f"{indices[is_outside][0].item()}"
            )
        flat = indices.flatten()
        places = ((flat >= self._rows.start) & (flat < self._rows.stop)).nonzero()[:, 0]
        found = functional.embedding(flat[places] - self._rows.start, self.weight, **self._options)
        rows = found.new_zeros(len(flat), self.embedding_dim).index_copy(0, places, found)
        shaped = rows.view(*indices.shape, self.embedding_dim)
        return collectives.all_reduce_forward(shaped, self._axis)


def _check_layer(layer: Any, kind: Any, maker: str) -> None:
    if not isinstance(layer, kind):
        raise InvalidArgument(f"{maker} is made from an nn.{kind.__name__}; got {layer!r}")
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    is_plain = getattr(layer.forward, "__func__", None) is kind.forward
    if not is_plain or hasattr(layer, "parametrizations") or any(getattr(layer, n) for n in hooks):
        raise InvalidArgument(
            f"this {type(layer).__name__} has a forward, hooks or parametrizations of its own, "
            f"which a {maker} would lose. Add them afterwards, or leave the layer whole."
        )
    if any(each.is_meta for each in layer.parameters()):
        raise InvalidArgument(
            f"{maker} needs a layer with values, and this one is on the meta device. "
            "To save memory, build and split one block at a time."
        )


def _whole_shape(parameter: Any) -> list[int]:
    """A tied one may have been cut already."""
    shape = [*parameter.shape]
    if (cut := placement_of(parameter).cut) is not None:
        shape[cut.dim] = cut.length
    return shape


def _widths(fused: int | Sequence[int], total: int) -> list[int]:
    if isinstance(fused, Sequence):
        widths = [require_count("each width in fused", width, 1) for width in fused]
    else:
        widths = [total // require_count("fused", fused, 1)] * fused
    if sum(widths) != total:
        raise InvalidArgument(
            f"fused must divide the {total} outputs, or list widths with that sum; got {fused!r}"
        )
    return widths


def _do_nothing(module: Any, arguments: Any) -> None:
    return None
