"""Which tokens go to which experts, and with what weight. It does not communicate."""

from typing import Any, NamedTuple

import torch


class Routing(NamedTuple):
    """Token t's choice number c is the route `c * tokens + t`."""

    slots: Any  # the routes that are taken, sorted by expert
    counts: list[int]  # of those, for each expert
    gates: Any  # by choice and token, and 0 where a route is dropped
    balance_loss: Any


def route(scores: Any, top_k: int, capacity: int) -> Routing:
    """A full expert prefers first choices to second ones, and then earlier tokens."""
    tokens, experts = scores.shape
    chances = scores.to(torch.promote_types(scores.dtype, torch.float32)).softmax(1)
    gates, chosen = (each.T for each in chances.topk(top_k, 1))
    targets, slots = chosen.flatten().sort(stable=True)
    wanted = torch.bincount(targets, minlength=experts)
    places = torch.arange(len(slots), device=slots.device) - (wanted.cumsum(0) - wanted)[targets]
    fits = places < capacity
    gates = gates * torch.empty_like(fits).index_copy(0, slots, fits).view(top_k, tokens)
    if top_k > 1:  # A lone gate would become 1, and leave the router without a gradient.
        total = gates.sum(0)
        gates = gates / total.masked_fill(total == 0, 1)
    shares = wanted.to(chances.dtype) / max(len(slots), 1)
    balance_loss = experts * (shares * chances.sum(0)).sum() / max(tokens, 1)
    return Routing(slots[fits], wanted.clamp(max=capacity).tolist(), gates, balance_loss)
