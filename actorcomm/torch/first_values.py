"""Gives a model on the meta device its values, a layer at a time, and alike on all ranks."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.noise import seed_of
from actorcomm.errors import InvalidArgument
from actorcomm.torch.layers import hollow, split
from actorcomm.torch.parameters import view_of
from actorcomm.torch.randomness import Dice


class FirstValues:
    """`init` is a function of a module, or tensors by name, or a safetensors file with those."""

    def __init__(self, module: Any, init: Any, seed: int, device: str) -> None:
        self._module, self._seed, self._device = module, seed, torch.device(device)
        self._init = _reset if init is None else init
        if not isinstance(init, Mapping | str | os.PathLike | None) and not callable(init):
            raise InvalidArgument(
                f"init must be a function of a module, a state dict or a file; got {init!r}"
            )
        self._params = dict(module.named_parameters())
        for each in self._params.values():  # In place, since an optimizer has them already.
            empty = torch.nn.Parameter(hollow(each, self._device), each.requires_grad)
            vars(empty).update(vars(each))
            torch.utils.swap_tensors(each, empty)
        self._layers = split(module, self._params)
        self._aliases: dict[int, list[str]] = {}
        self._saved = None if callable(self._init) else _open(self._init)
        self._fill_buffers()

    def __call__(self) -> Iterator[tuple[str, Array]]:
        for number, (_, names) in enumerate(self._layers):
            self._fill(number)
            yield from ((name, view_of(self._params[name], name)) for name in names)
            self._hollow(number)

    def make_whole(self) -> None:
        made = {name: self._params[name].data for name, _ in self()}
        for name, values in made.items():
            self._params[name].data = values

    def _fill_buffers(self) -> None:
        """Now, since every rank needs them, a replacement too."""
        owners = set()
        for owner in self._module.modules():
            for key, each in owner.named_buffers(recurse=False):
                if each.is_meta:
                    owner._buffers[key] = hollow(each, self._device).clone()
                    owners.add(id(owner))
        # Hugging Face saves some models, such as GPT-2, under the names of the part without a head.
        prefix = f"{getattr(self._module, 'base_model_prefix', '')}."
        for name, each in self._module.state_dict(keep_vars=True).items():
            self._aliases.setdefault(id(each), []).extend([name, name.removeprefix(prefix)])
        for number in range(len(self._layers)):
            if any(id(each) in owners for each in self._modules(number)):
                self._fill(number)
                self._hollow(number)

    def _modules(self, number: int) -> list[Any]:
        """Children before their parents, as `apply` has them. The last layer has all the rest."""
        is_last, order = number == len(self._layers) - 1, list[Any]()
        (self._module if is_last else self._layers[number][0]).apply(order.append)
        earlier = self._layers[:number] if is_last else ()
        taken = {id(each) for layer, _ in earlier for each in layer.modules()}
        return [each for each in order if id(each) not in taken]

    def _tensors(self, number: int, kind: str) -> list[Any]:
        owned = (getattr(each, kind)(recurse=False) for each in self._modules(number))
        return [*{id(each): each for tensors in owned for each in tensors}.values()]

    def _fill(self, number: int) -> None:
        params, buffers = self._tensors(number, "parameters"), self._tensors(number, "buffers")
        for each in params:
            each.data = hollow(each, self._device).clone(memory_format=torch.contiguous_format)
        seed = seed_of("init", self._seed, number) & 0xFFFFFFFF
        with torch.no_grad(), Dice(seed, self._device).rolling():
            if self._saved is not None:
                self._make_unsaved(number)
                self._copy_in([*params, *buffers], *self._saved)
            for each in self._modules(number) if callable(self._init) else ():
                if [*each.parameters(recurse=False), *each.buffers(recurse=False)]:
                    self._init(each)
        for each in [*params, *self._tensors(number, "buffers")]:
            if each.is_floating_point() and each.isnan().any():
                named = (*self._params.items(), *self._module.named_buffers())
                name = next(name for name, tensor in named if tensor is each)
                raise InvalidArgument(
                    f"{name} has got no values. Pass init= a function that fills a module's own "
                    "tensors, or a state dict or safetensors file that has it; or make it off the "
                    "meta device."
                )

    def _hollow(self, number: int) -> None:
        for each in self._tensors(number, "parameters"):
            each.data = hollow(each, self._device)

    def _make_unsaved(self, number: int) -> None:
        """No file has such buffers as a rotary embedding's. Hugging Face's models can make them."""
        for each in self._modules(number):
            if any(id(buffer) not in self._aliases for buffer in each.buffers(recurse=False)):
                getattr(self._module, "_init_weights", _reset)(each)

    def _copy_in(self, tensors: list[Any], names: set[str], read: Callable[[str], Any]) -> None:
        for each in tensors:
            for name in [name for name in self._aliases.get(id(each), ()) if name in names][:1]:
                if (values := read(name)).shape != each.shape:
                    shapes = f"{tuple(values.shape)} in init, and {tuple(each.shape)} in the model"
                    raise InvalidArgument(f"{name} has the shape {shapes}")
                each.copy_(values)


def _reset(module: Any) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, name):
            getattr(module, name)()
            return


def _open(init: Any) -> tuple[set[str], Callable[[str], Any]]:
    if isinstance(init, Mapping):
        return set(init), init.__getitem__
    from safetensors import SafetensorError, safe_open

    path = Path(init) / "model.safetensors" if Path(init).is_dir() else Path(init)
    try:
        file: Any = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InvalidArgument(f"init must name a safetensors file; {path}: {error}") from None
    return set(file.keys()), file.get_tensor
