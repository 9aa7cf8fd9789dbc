"""Keeps a module's buffers, such as BatchNorm's statistics, the same whoever computes what."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument
from actorcomm.torch.parameters import as_real
from actorcomm.training.replica import Buffers

FRACTION_STEPS = 2.0**40  # Sums of 8,192 such fractions are exact in float64, in any order.


class ModuleBuffers(Buffers):
    """Of those in the `state_dict`. One that never changes, such as a mask, does not travel.

    If it `is_exact`, a change is summed as its whole part and its rounded fraction.
    """

    def __init__(self, module: Any, is_exact: bool) -> None:
        saved = module.state_dict(keep_vars=True)
        self.names = [n for n, each in module.named_buffers() if n in saved and is_dense(each)]
        homes = {name: name.rpartition(".") for name in self.names}
        self._homes = {
            n: (module.get_submodule(at)._buffers, key) for n, (at, _, key) in homes.items()
        }
        self._limbs = 2 if is_exact else 1
        self._tensors: dict[str, Any] = {}  # as the step found them
        self._start: dict[str, Any] = {}  # and their values
        self._moving: list[str] = []  # These are no longer compared, which would wait for a GPU.
        self._changes: dict[str, Array] = {}
        self._is_rewound = True
        self._left: Any = None  # the flat change by the open micro-batch

    def begin_step(self) -> None:
        self._tensors = {name: self._current(name) for name in self.names}
        self._start = {name: each.detach().clone() for name, each in self._tensors.items()}
        self._changes, self._is_rewound = {}, True

    def rewind(self) -> None:
        if not self._is_rewound:
            self._restore(self.names)
        self._is_rewound = False

    def capture(self) -> None:
        """Before backward, which may run a forward pass again."""
        for name, start in self._start.items():
            if (now := self._current(name)) is None or now.shape != start.shape:
                raise InvalidArgument(
                    f"the buffer {name} changed its shape, so it has no mean. If it is a cache, "
                    "register it with persistent=False."
                )
        known = set(self._moving)
        self._moving += [
            name
            for name, start in self._start.items()
            if name not in known and not torch.equal(self._current(name), start)
        ]
        if self._moving:
            now = _flat([*map(self._current, self._moving)])
            start = _flat([self._start[name] for name in self._moving])
            self._left = now - _finite(start)

    def count(self, part: float) -> None:
        """After backward. `part` is that of the step's samples which the micro-batch had."""
        if self._moving:
            change = self._left.cpu().numpy() * part
            limbs = _split(change) if self._limbs == 2 else change[None]
            for name, stretch in self._stretches(self._moving):
                self._changes[name] = self._changes.get(name, 0) + limbs[:, stretch]

    def reset(self) -> None:
        self._changes = {}
        self._restore(self.names)
        self._is_rewound = True

    def moved(self) -> Collection[str]:
        return self._changes.keys()

    def pack(self, names: Sequence[str], leads: bool) -> Array:
        """The changes are added to the leader's values, in case that the ranks' have parted."""
        stretches = self._stretches(names)
        packed = np.zeros((1 + self._limbs, stretches[-1][1].stop if names else 0))
        if names and leads:
            packed[0] = _finite(_flat([self._start[name] for name in names])).cpu().numpy()
        for name, stretch in stretches:
            packed[1:, stretch] = self._changes.get(name, 0)
        return packed

    def commit(self, names: Sequence[str], total: Array) -> None:
        if not names:
            return
        start = _flat([self._start[name] for name in names])
        values = torch.from_numpy(total[0] + total[1:].sum(axis=0)).to(start.device)
        has_changed = values != start
        with torch.no_grad():
            for name, stretch in self._stretches(names):
                buffer = as_real(self._tensors[name])
                new = values[stretch] if buffer.is_floating_point() else values[stretch].round()
                where = has_changed[stretch].view(buffer.shape).to(buffer.device)
                buffer.copy_(torch.where(where, new.view(buffer.shape).to(buffer), buffer))

    def _current(self, name: str) -> Any:
        home, key = self._homes[name]
        return home[key]

    def _stretches(self, names: Sequence[str]) -> list[tuple[str, slice]]:
        edges = itertools.accumulate((as_real(self._start[n]).numel() for n in names), initial=0)
        return [*zip(names, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)]

    def _restore(self, names: Sequence[str]) -> None:
        for name in names:  # A module may have put another tensor in its place.
            home, key = self._homes[name]
            home[key] = self._tensors[name]
        if names:
            with torch.no_grad():
                starts = [self._start[name] for name in names]
                torch._foreach_copy_([self._tensors[name] for name in names], starts)


def is_dense(buffer: Any) -> bool:
    return buffer.layout is torch.strided


def _finite(start: Any) -> Any:
    """What changes count from. A running minimum starts at infinity."""
    return start.nan_to_num(0.0, 0.0, 0.0)


def _flat(tensors: Sequence[Any]) -> Any:
    device = tensors[0].device
    return torch.cat([as_real(t.detach()).reshape(-1).to(device, torch.float64) for t in tensors])


@np.errstate(all="ignore")
def _split(change: Array) -> Array:
    whole = np.rint(change)
    fraction = np.nan_to_num(change - whole)
    return np.stack([whole, np.rint(fraction * FRACTION_STEPS) / FRACTION_STEPS])
