"""Gives each tensor rank random numbers of its own where its tensors are its own.

Draws for parts of uneven width leave the ranks' generators at different places. So `part` moves
to a seed of this rank's, from which `rejoin` works out one that all have in common. All that they
need to know lies in the generator's seed. Whatever restores a generator, as recomputing
activations does, therefore restores this too, and an exception leaves nothing else behind.
"""

from typing import Any

import torch

_BITS = 40
_MASK = (1 << _BITS) - 1
_APART = 0x5AC3E7 << _BITS  # marks a seed of one rank's own
_STRIDE = 0x9E3779B97F  # Odd, since the CPU's generator reads only a seed's lower 32 bits.
_MULTIPLIER, _INCREMENT = 0x5DEECE66D, 11  # They run through all seeds before any comes again.


def part(index: int, device: Any) -> None:
    for generator in _generators(device):
        if (seed := generator.initial_seed()) & ~_MASK != _APART:
            generator.manual_seed(_APART | (_after(seed) + (index + 1) * _STRIDE) & _MASK)


def rejoin(index: int, device: Any) -> None:
    """Also without a `part`, as on a stage whose input is split already."""
    for generator in _generators(device):
        is_apart = (seed := generator.initial_seed()) & ~_MASK == _APART
        generator.manual_seed((seed - (index + 1) * _STRIDE if is_apart else _after(seed)) & _MASK)


def _after(seed: int) -> int:
    return seed * _MULTIPLIER + _INCREMENT


def _generators(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
