"""What a codec does."""

from abc import ABC, abstractmethod

from actorcomm.arrays.dtypes import Array


class Codec(ABC):
    """Works on flat float32 or float64 arrays, and keeps no state of its own.

    They are numpy's or CuPy's, and numpy's functions serve for both. `add` must give the same bits
    on either side, so it does its float32 arithmetic with `arrays.kernels`.
    """

    @abstractmethod
    def __str__(self) -> str:
        """The codec as a string. All ranks must have the same."""

    @abstractmethod
    def take(self, values: Array) -> tuple[Array, ...]:
        """Return what is to be sent, and leave in `values` only what it does not cover."""

    @abstractmethod
    def add(self, total: Array, encoded: tuple[Array, ...]) -> None:
        """Add what one rank sent to `total`."""
