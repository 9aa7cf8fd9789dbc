"""Lends the global generators of Python, numpy and torch a state, and gives the user's back."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class Dice:
    """A seeded state, which goes on from one `rolling` to the next."""

    def __init__(self, seed: int, device: Any = None) -> None:
        self._seed, self._state = seed, list[Any]()
        self._generators = [torch.default_generator]
        if device is not None and device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])

    @contextlib.contextmanager
    def rolling(self, is_last: bool = True) -> Iterator[None]:
        users = self._read()
        self._write(self._state) if self._state else self._start()
        try:
            yield
        finally:
            self._state = [] if is_last else self._read()
            self._write(users)

    def _start(self) -> None:
        random.seed(self._seed)
        np.random.seed(self._seed)
        for generator in self._generators:
            generator.manual_seed(self._seed)

    def _read(self) -> list[Any]:
        torchs = (generator.get_state() for generator in self._generators)
        return [random.getstate(), np.random.get_state(), *torchs]

    def _write(self, state: list[Any]) -> None:
        pythons, numpys, *torchs = state
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, its in zip(self._generators, torchs, strict=True):
            generator.set_state(its)
