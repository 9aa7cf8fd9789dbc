"""Which layers each stage of a pipeline holds, and which weights stages have in common."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from actorcomm.errors import InvalidArgument, require_count, require_number
from actorcomm.torch.parallel.building import Builder, build, by_name
from actorcomm.torch.parallel.placement import mark
from actorcomm.torch.parallel.schedules import partition


class Tie(NamedTuple):
    name: str  # on this stage
    stages: list[int]


def balance_stages(layers: Any, stages: int) -> list[int]:
    """How many layers in a row each stage should get, so that the dearest costs the least.

    A layer may be given as its cost. A module costs its number of parameters, and so does a
    function that makes one, which is called on the meta device.
    """
    named = by_name("layers", layers)
    if require_count("stages", stages, 1) > len(named):
        raise InvalidArgument(f"{len(named)} layers are too few for {stages} stages")
    return partition([_cost(*each) for each in named.items()], stages)


def _cost(name: str, layer: Any) -> float:
    if callable(layer):
        with torch.device("meta"):
            return sum(each.numel() for each in build(name, layer).parameters())
    if math.isinf(cost := require_number(f"the cost of layer {name}", layer, 0)):
        raise InvalidArgument(f"the cost of layer {name} must be finite")
    return cost


def tie_weights(
    layers: dict[str, Any], stage_of: dict[str, int], stage: int, builder: Builder, tied: Any
) -> list[Tie]:
    """Make the ties that `tied` asks for, and mark and list this stage's ties to other stages."""
    ties = []
    for names in _names_of_each_weight(layers, tied):
        places = [(name, stage_of[name.partition(".")[0]]) for name in names]
        if not (own := [name for name, place in places if place == stage]):
            continue
        parameter = _find(builder, next(name for name in names if name not in tied))
        for name in own:
            if (shape := _find(builder, name).shape) != parameter.shape:
                raise InvalidArgument(
                    f"{name} has the shape {tuple(shape)}, so it cannot be tied to a weight of "
                    f"the shape {tuple(parameter.shape)}"
                )
            layer, _, rest = name.partition(".")
            path, _, last = rest.rpartition(".")
            setattr(builder[layer].get_submodule(path), last, parameter)
        if len(stages := sorted({place for _, place in places})) > 1:
            mark(parameter, tied_to=names[0])
            ties.append(Tie(own[0], stages))
    return ties


def _names_of_each_weight(layers: dict[str, Any], tied: Any) -> list[list[str]]:
    """Of those that have several, in the order of the layers, and the same on all stages."""
    if not isinstance(tied, Mapping) or not all(
        isinstance(name, str) and name.partition(".")[0] in layers and source not in tied
        for copy, source in tied.items()
        for name in (copy, source)
    ):
        raise InvalidArgument(
            "tied must map parameters' names to those whose weights they take, as in "
            f'{{"9.weight": "0.weight"}}, with no name on both sides; got {tied!r}'
        )
    firsts: dict[Any, str] = {}
    sources = {
        name: firsts.setdefault(parameter, name)
        for prefix, layer in layers.items()
        if isinstance(layer, nn.Module)
        for name, parameter in layer.named_parameters(prefix, remove_duplicate=False)
    }
    for copy, source in tied.items():
        sources[copy] = sources.setdefault(source, source)
    groups: dict[str, list[str]] = {}
    numbers = {name: number for number, name in enumerate(layers)}
    for name in sorted(sources, key=lambda name: numbers[name.partition(".")[0]]):
        groups.setdefault(sources[name], []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def _find(builder: Builder, name: str) -> Any:
    layer, _, rest = name.partition(".")
    known = dict(builder[layer].named_parameters(remove_duplicate=False))
    if rest not in known:
        raise InvalidArgument(f"tied names {name}, but layer {layer} has only {[*known]}")
    return known[rest]
