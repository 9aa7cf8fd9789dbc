"""Puts the parts of a model that a mesh's ranks hold together again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from actorcomm.torch.parallel.mesh import Mesh
from actorcomm.torch.parallel.placement import placement_of


def describe_part(module: Any, mesh: Mesh) -> dict[str, Any]:
    """By name, what this rank gives, on the host, and where that lies if it is cut."""
    part = {}
    for name, value in module.state_dict(keep_vars=True).items():
        placement, is_tensor = placement_of(value), torch.is_tensor(value)
        is_first = (placement.cut or not mesh.tensor.index) and (
            placement.is_experts or not mesh.expert.index
        )
        where = None
        if (cut := placement.cut) is not None:
            where = cut.dim, cut.length, [(each.start, each.stop) for each in cut.stretches]
        if is_first:
            part[name] = value.detach().cpu() if is_tensor else value, where
    return part


def assemble(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, (value, where) in (item for part in parts for item in part.items()):
        if where is None:
            state[name] = value
            continue
        dim, length, stretches = where
        if name not in state:
            state[name] = value.new_empty([*value.shape[:dim], length, *value.shape[dim + 1 :]])
        sizes = [stop - start for start, stop in stretches]
        for (start, stop), each in zip(stretches, value.split(sizes, dim), strict=False):
            state[name].narrow(dim, start, stop - start).copy_(each)
    return state
