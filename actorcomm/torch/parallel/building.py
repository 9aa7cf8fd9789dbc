"""Layers that are given as modules, or as functions that only the ranks which need them call."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from actorcomm.errors import InvalidArgument
from actorcomm.torch.parallel.mesh import Mesh
from actorcomm.torch.randomness import Dice


def draw_seeds(count: int) -> list[int]:
    """It takes one number from torch's generator, so ranks that were in step stay so."""
    entropy = torch.randint(1 << 62, (), device="cpu").item()
    return [*map(int, np.random.SeedSequence(entropy).generate_state(count))]


def by_name(what: str, layers: Any) -> dict[str, Any]:
    """With the names that an nn.Sequential of them would give."""
    if isinstance(layers, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return dict(layers._modules)
    if isinstance(layers, Mapping):
        return dict(layers)
    if not isinstance(layers, Iterable):
        raise InvalidArgument(
            f"{what} must be an nn.Sequential, a list or a dict; got {type(layers).__name__}"
        )
    return {str(number): layer for number, layer in enumerate(layers)}


def build(name: str, layer: Any) -> Any:
    is_maker = callable(layer) and not isinstance(layer, nn.Module)
    if not isinstance(built := layer() if is_maker else layer, nn.Module):
        raise InvalidArgument(
            f"layer {name} must be a module, or a function without arguments that makes one; "
            f"got {built!r}"
        )
    return built


class Builder:
    """Each layer has a seed of its own, so its weights do not depend on who else builds what."""

    def __init__(self, layers: dict[str, Any], mesh: Mesh) -> None:
        self._layers, self._mesh = dict(layers), mesh
        is_lazy = not all(isinstance(each, nn.Module) for each in layers.values())
        self._seeds = dict(zip(layers, draw_seeds(len(layers)), strict=True)) if is_lazy else {}

    def __getitem__(self, name: str) -> Any:
        if not isinstance(self._layers[name], nn.Module):
            with Dice(self._seeds[name], self._device()).rolling():
                self._layers[name] = build(name, self._layers[name])
        return self._layers[name]

    def _device(self) -> Any:
        if not torch.cuda.is_available():
            return None
        device = torch.device(self._mesh._comm.device)
        if device.type == "cuda":
            torch.cuda.init()  # It makes the generators.
        return device
