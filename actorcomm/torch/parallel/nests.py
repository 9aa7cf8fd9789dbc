"""Tensors inside tuples, lists and dicts, as batches and the values between stages are."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def mapped(change: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """The nest with `change(tensor, *those at its place in the others)` for each tensor."""
    if torch.is_tensor(nest):
        return change(nest, *others)
    if isinstance(nest, Mapping):
        return {key: mapped(change, nest[key], *(each[key] for each in others)) for key in nest}
    if isinstance(nest, list | tuple):
        items = [mapped(change, *row) for row in zip(nest, *others, strict=True)]
        return items if isinstance(nest, list) else getattr(nest, "_make", tuple)(items)
    return nest


def tensors_in(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found


def refilled(nest: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    return mapped(lambda _: next(remaining), nest)
