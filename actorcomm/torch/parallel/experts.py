"""A mixture of experts, of which each rank of the expert axis holds some."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from actorcomm.errors import InvalidArgument, require_count, require_number
from actorcomm.torch.parallel.building import Builder, by_name
from actorcomm.torch.parallel.collectives import all_to_all
from actorcomm.torch.parallel.mesh import Mesh, check_mesh
from actorcomm.torch.parallel.peers import Peers
from actorcomm.torch.parallel.placement import mark, mark_absent
from actorcomm.torch.parallel.routing import route
from actorcomm.torch.parallel.shares import check_sizes, even_sizes, stretch_of


class MixtureOfExperts(nn.Module):  # type: ignore[misc]
    """Sends each of this rank's tokens to its `top_k` experts, and mixes what they give.

    `experts` lists all of them, as modules or as functions that make one. Each maps
    (tokens, `width`) to the same shape. `sizes` lists how many each rank holds. An expert takes at
    most `ceil(top_k * capacity_factor * tokens / experts)` of a rank's tokens. After a call,
    `balance_loss` is that of this rank's tokens, and `dropped` counts their routes over capacity.
    """

    def __init__(
        self,
        width: int,
        experts: Any,
        mesh: Mesh,
        *,
        top_k: int = 2,
        capacity_factor: float | None = None,
        sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self._mesh, axis = mesh, check_mesh(mesh).expert
        listed = by_name("experts", experts)
        self._width, self._count = require_count("width", width, 1), len(listed)
        self.top_k = require_count("top_k", top_k, 1)
        if top_k > self._count:
            raise InvalidArgument(f"top_k must be at most the {self._count} experts; got {top_k}")
        if capacity_factor is not None:
            capacity_factor = require_number("capacity_factor", capacity_factor, 0, above=True)
        self.capacity_factor = capacity_factor
        sizes = even_sizes(self._count, axis.size) if sizes is None else sizes
        sizes = check_sizes("sizes", sizes, axis.size, self._count)
        self._stretches = [stretch_of(sizes, index) for index in range(axis.size)]
        _check_apart(listed)
        self.router = nn.Linear(width, self._count, bias=False)
        builder, names = Builder(listed, mesh), [*listed]
        own = [names[number] for number in self._stretches[axis.index]]
        self.experts = nn.ModuleDict({name: builder[name] for name in own})
        mark_absent(self.experts, (name for name in names if name not in own))
        for parameter in self.experts.parameters():
            mark(parameter, is_experts=True)
        self.balance_loss: Any = None
        self.dropped = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "balance_loss": None}  # Its graph cannot be copied.

    def forward(self, x: Any) -> Any:
        if x.shape[-1:] != (self._width,):
            raise InvalidArgument(
                f"the experts take tokens of width {self._width}; got the shape {tuple(x.shape)}"
            )
        tokens = x.reshape(-1, self._width)
        routes = self.top_k * len(tokens)
        wanted = routes * (self.capacity_factor or math.inf) / self._count if routes else 0
        routing = route(self.router(tokens), self.top_k, math.ceil(min(wanted, routes)))
        self.balance_loss, self.dropped = routing.balance_loss, routes - len(routing.slots)
        results = self._visit(tokens.repeat(self.top_k, 1)[routing.slots], routing.counts)
        # Each route has a row of its own, since a sum by index has no fixed order on a GPU.
        spread = results.new_zeros(routes, self._width).index_copy(0, routing.slots, results)
        by_choice = spread.view(self.top_k, *tokens.shape) * routing.gates[..., None].to(x.dtype)
        return by_choice.sum(0, dtype=x.dtype).view(x.shape)

    def _visit(self, rows: Any, counts: list[int]) -> Any:
        """Take rows that are sorted by expert to their experts, and bring back the results."""
        axis = self._mesh.expert
        table = np.array([counts])
        if axis.size > 1:
            nothing = partial(np.zeros, (axis.size, self._count), int)
            table = Peers(axis).run(lambda group: group.all_gather(table[0]), nothing)
        coming = table[:, self._stretches[axis.index]]
        given = [sum(counts[each.start : each.stop]) for each in self._stretches]
        taken = coming.sum(1).tolist()
        if torch.is_grad_enabled() and not rows.requires_grad:
            rows.requires_grad_()  # Peers may need this rank in backward, whatever it needs itself.
        results = self._compute(all_to_all(rows, axis, sizes=given, received=taken), coming)
        results = all_to_all(results, axis, sizes=taken, received=given)
        if results.requires_grad:
            results.register_hook(partial(_unless_weightless, self._mesh))
        return results

    def _compute(self, rows: Any, coming: Any) -> Any:
        """The rows are sorted by source, and then by expert, as `coming` counts them."""
        if not (count := len(self.experts)):
            return rows
        pieces, results = rows.split(coming.ravel().tolist()), []
        # An expert without tokens runs too, so that all ranks run the same layers in every step.
        for number, (name, expert) in enumerate(self.experts.items()):
            batch = torch.cat(pieces[number::count])
            if getattr(result := expert(batch), "shape", None) != batch.shape:
                got = tuple(result.shape) if torch.is_tensor(result) else type(result).__name__
                raise InvalidArgument(
                    f"expert {name} must keep its input's shape {tuple(batch.shape)}; got {got}"
                )
            results.append(result.to(rows.dtype).split(coming[:, number].tolist()))
        return torch.cat([piece for source in zip(*results, strict=True) for piece in source])


def _unless_weightless(mesh: Mesh, gradient: Any) -> Any:
    return torch.zeros_like(gradient) if mesh._is_weightless else gradient


def _check_apart(experts: dict[str, Any]) -> None:
    holders: dict[Any, str] = {}
    for name, expert in experts.items():
        for parameter in expert.parameters() if isinstance(expert, nn.Module) else ():
            if (first := holders.setdefault(parameter, name)) != name:
                raise InvalidArgument(
                    f"experts {first} and {name} share a parameter. Make each expert anew, and "
                    "keep what they have in common outside the mixture."
                )
