"""What a trainer must know of a parameter that is only a part of the whole model's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

_ATTRIBUTE = "_actorcomm_placement"
_ABSENT = "_actorcomm_absent"


@dataclass(frozen=True, slots=True)
class Cut:
    """This rank has these `stretches` of the whole parameter's axis `dim`, one after another."""

    dim: int
    length: int
    stretches: tuple[range, ...]


@dataclass(frozen=True, slots=True)
class Placement:
    """By default, a parameter is whole, and the same on all tensor and expert ranks of its stage.

    Its name must be the one that it has in the whole model.
    """

    cut: Cut | None = None  # along the mesh's tensor axis
    is_experts: bool = False  # Only one rank of the expert axis has it.
    tied_to: str | None = None  # its first name in the whole model, if several stages have it


def placement_of(parameter: Any) -> Placement:
    return getattr(parameter, _ATTRIBUTE, Placement())


def mark(parameter: Any, **changes: Any) -> None:
    setattr(parameter, _ATTRIBUTE, replace(placement_of(parameter), **changes))


def absent_from(module: Any) -> tuple[str, ...]:
    """The names of the children that it has in the whole model, and that other ranks hold."""
    return getattr(module, _ABSENT, ())


def mark_absent(module: Any, names: Iterable[str]) -> None:
    setattr(module, _ABSENT, tuple(names))
