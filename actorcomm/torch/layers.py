"""ZeRO stage 3 for a module: each layer's parameters are there only while it computes.

What autograd saves of a parameter is replaced by a note, and gathered again when backward reads it.
Between uses a parameter has its shape, and is NaN throughout.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from actorcomm.arrays import foreign
from actorcomm.arrays.dtypes import Array
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument
from actorcomm.training.sharded.rounds import Served
from actorcomm.training.sharded.scattering import Scattering

Flats = dict[int, Any]  # a layer's units, as flat tensors


class _Note(NamedTuple):
    """A view of a unit, or of the copy that autocast has made of the parameter `cast`."""

    layer: int
    unit: int | None
    cast: str | None
    dtype: Any
    view: tuple[Any, ...]  # size, stride and offset


class _Kept(NamedTuple):
    tensor: Any
    version: int


def split(module: Any, params: Mapping[str, Any]) -> list[tuple[Any, list[str]]]:
    """The layers are the entries of the outermost lists, and the module itself with the rest."""
    name_of, taken = {id(each): name for name, each in params.items()}, set[int]()
    layers = []
    for layer in [*_entries(module), module]:
        own = [each for each in layer.parameters() if id(each) not in taken]
        taken.update(map(id, own))
        layers += [(layer, [name_of[id(each)] for each in own])] if own else []
    if len(taken) < len(params):
        raise InvalidArgument(
            "at zero_stage=3, all of the optimizer's parameters must be the model's"
        )
    return layers


def _entries(module: Any) -> Iterator[Any]:
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    for child in module.children():
        has_forward = type(child).forward is not torch.nn.Module.forward
        yield from [child] if is_list and has_forward else _entries(child)


def hollow(parameter: Any, device: Any) -> Any:
    """What stands in for its values."""
    filler = torch.nan if parameter.is_floating_point() else 0
    return torch.full((), filler, dtype=parameter.dtype, device=device).expand(parameter.shape)


class GatheredLayers:
    def __init__(
        self,
        module: Any,
        params: Mapping[str, Any],
        first_values: Callable[[], Iterable[tuple[str, Array]]] | None,
    ) -> None:
        self._module, self._params, self.first_values = module, params, first_values
        layers = split(module, params)
        self.names: Sequence[Sequence[str]] = [names for _, names in layers]
        self._name_of = {id(each): name for name, each in params.items()}
        self._layer_of = {name: at for at, names in enumerate(self.names) for name in names}
        self._hollows = {name: hollow(each, each.device) for name, each in params.items()}
        self._attempt: Scattering | None = None  # while the model may run
        self._borrowers = Counter[int]()
        self._lent: dict[int, Flats] = {}
        self._recent: tuple[int, Flats] | None = None
        self._coming: tuple[int, Operation[Served]] | None = None
        self._trail: tuple[int, int] = (-1, -1)  # the last two layers that were gathered
        self._successors: dict[tuple[int, int], int] = {}
        own = {id(layer): at for at, (layer, _) in enumerate(layers)}
        for each in module.modules():  # A module's own parameters may be tied to another layer's.
            needed = {self._layer_of[self._name_of[id(p)]] for p in each.parameters(recurse=False)}
            if needed := needed | ({own[id(each)]} if id(each) in own else set()):
                # The call has the module's hooks, and recomputation only the forward.
                for name in ("_call_impl", "forward"):
                    setattr(each, name, partial(self._forward, sorted(needed), getattr(each, name)))

    def hollow(self, names: Iterable[str]) -> None:
        for name in names:
            self._params[name].data = self._hollows[name]

    def named_state(self, params: Mapping[str, Array]) -> Mapping[str, Any]:
        state = self._module.state_dict(keep_vars=True)
        for key, each in state.items():
            if (name := self._name_of.get(id(each))) is not None:
                state[key] = foreign.as_tensor(params[name]).view(each.shape)
            elif torch.is_tensor(each):
                state[key] = each.detach().to("cpu", copy=True)
        return dict(state)

    @contextlib.contextmanager
    def lending(self, attempt: Scattering) -> Iterator[None]:
        was_caching, self._attempt = torch.is_autocast_cache_enabled(), attempt
        torch.set_autocast_cache_enabled(False)  # It would keep a copy of every layer.
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            self._attempt = self._recent = self._coming = None
            self._trail = (-1, -1)

    def _forward(self, layers: list[int], forward: Any, *arguments: Any, **options: Any) -> Any:
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_watched = outer is not None and getattr(outer[0], "func", None) == self._pack
        if is_watched and all(map(self._lent.__contains__, layers)):
            return forward(*arguments, **options)
        with contextlib.ExitStack() as stack:
            for layer in layers:
                self._borrow(layer)
                stack.callback(self._give_back, layer)
            if not is_watched:  # Those of activation checkpointing still get all else.
                hooks = partial(self._pack, outer), partial(self._unpack, outer)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            return forward(*arguments, **options)

    def _borrow(self, layer: int) -> None:
        if not self._borrowers[layer]:
            self._lent[layer] = flats = self._fetch(layer)
            for name in self.names[layer]:
                self._params[name].data = self._values(name, flats)
        self._borrowers[layer] += 1

    def _give_back(self, layer: int) -> None:
        self._borrowers[layer] -= 1
        if not self._borrowers[layer]:
            del self._lent[layer]
            self.hollow(self.names[layer])

    def _values(self, name: str, flats: Flats) -> Any:
        assert self._attempt is not None
        number = self._attempt.unit_of[name]
        stretch = self._attempt.rounds.units[number].stretches[name]
        return flats[number][stretch].view(self._params[name].shape)

    def _fetch(self, layer: int) -> Flats:
        if (attempt := self._attempt) is None:
            raise InvalidArgument(
                "at zero_stage=3 no rank has the whole model, so it runs only inside a step or "
                "evaluate(). For anything else, load trainer.model_state() into another copy."
            )
        if layer in self._lent:
            return self._lent[layer]
        if self._recent is not None and self._recent[0] == layer:
            return self._recent[1]
        coming, self._coming, self._recent = self._coming, None, None
        operation = coming[1] if coming and coming[0] == layer else self._ask_for(layer)
        self._successors[self._trail], self._trail = layer, (self._trail[1], layer)
        if (following := self._successors.get(self._trail)) is not None:
            self._coming = following, self._ask_for(following)
        if (gathered := attempt.await_(operation)) is None:  # The pass goes on, and is void.
            rounds, numbers = attempt.rounds, self._units(layer)
            gathered = {
                n: rounds.empty(rounds.units[n].size, rounds.units[n].dtype) for n in numbers
            }
            for flat in gathered.values():
                flat.fill(0)
        self._recent = layer, {number: foreign.as_tensor(flat) for number, flat in gathered.items()}
        return self._recent[1]

    def _units(self, layer: int) -> list[int]:
        assert self._attempt is not None
        return sorted({*map(self._attempt.unit_of.__getitem__, self.names[layer])})

    def _ask_for(self, layer: int) -> Operation[Served]:
        assert self._attempt is not None
        return self._attempt.ask_for(self._units(layer))

    def _pack(self, outer: Any, tensor: Any) -> object:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and tensor.layout is torch.strided and (note := self._note(tensor)):
            return note
        return _Kept(tensor.detach(), tensor._version) if outer is None else outer[0](tensor)

    def _note(self, tensor: Any) -> _Note | None:
        view = tensor.size(), tensor.stride(), tensor.storage_offset()
        address = tensor.untyped_storage().data_ptr()
        for layer, flats in self._lent.items():
            for number, flat in flats.items():
                if (flat.data_ptr(), flat.dtype) == (address, tensor.dtype):
                    return _Note(layer, number, None, tensor.dtype, view)
        base = tensor if tensor._base is None else tensor._base
        if type(made_by := base.grad_fn).__name__ == "ToCopyBackward0" and base.is_contiguous():
            source = getattr(made_by.next_functions[0][0], "variable", None)
            if (name := self._name_of.get(id(source))) and self._params[
                name
            ].device == tensor.device:
                return _Note(self._layer_of[name], None, name, tensor.dtype, view)
        return None

    def _unpack(self, outer: Any, packed: Any) -> Any:
        if isinstance(packed, _Note):
            flats = self._fetch(packed.layer)
            if packed.cast is not None:
                return self._values(packed.cast, flats).to(packed.dtype).as_strided(*packed.view)
            assert packed.unit is not None
            return flats[packed.unit].as_strided(*packed.view)
        if outer is not None:
            return outer[1](packed)
        if packed.tensor._version != packed.version:  # Hooks turn torch's own check off.
            raise RuntimeError("a tensor that backward needs has been changed in place")
        return packed.tensor
