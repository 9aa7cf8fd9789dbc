"""Activation checkpointing that leaves a model's structure and names as they are."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from actorcomm.errors import InvalidArgument
from actorcomm.torch.parallel.pipeline import Pipeline
from actorcomm.torch.parallel.placement import absent_from


def recompute(model: Any, wanted: object) -> None:
    """`wanted` is True for the blocks of the model's lists, or modules and classes of modules."""
    if wanted is None or wanted is False:
        return
    listed = wanted if isinstance(wanted, list | tuple | set | torch.nn.ModuleList) else [wanted]
    chosen = [*_blocks(model)] if wanted is True else [*_matching(model, [*listed])]
    if not (chosen or absent_from(model)):  # Another stage of a pipeline may have them.
        raise InvalidArgument(
            f"recompute={wanted!r} finds no block in the model. True takes the entries of a "
            "ModuleList or Sequential that have layers of their own; or list modules or classes."
        )
    for module in chosen:
        if getattr(module.forward, "func", None) is not _forward_twice:
            module.forward = partial(_forward_twice, module.forward)


def _blocks(module: Any) -> Iterator[Any]:
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential | Pipeline)
    for child in module.children():
        is_block = any(True for _ in child.children()) and not isinstance(
            child, torch.nn.ModuleList
        )
        yield from [child] if is_list and is_block else _blocks(child)


def _matching(model: Any, listed: list[Any]) -> Iterator[Any]:
    own = {*map(id, model.modules())}
    for each in listed:
        is_elsewhere = isinstance(each, torch.nn.Module) and absent_from(model)
        is_class = isinstance(each, type) and issubclass(each, torch.nn.Module)
        if not (is_class or id(each) in own or is_elsewhere):
            raise InvalidArgument(
                f"recompute takes True, or modules of the model, or their classes; got {each!r}"
            )
    classes, ids = tuple(each for each in listed if isinstance(each, type)), {*map(id, listed)}
    return (each for each in model.modules() if isinstance(each, classes) or id(each) in ids)


def _forward_twice(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    bound = partial(forward, **options)
    return torch.utils.checkpoint.checkpoint(bound, *arguments, use_reentrant=False)
