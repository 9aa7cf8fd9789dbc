"""Splits the named layers of an existing model among the tensor ranks."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from actorcomm.errors import InvalidArgument
from actorcomm.torch.parallel.layers import SplitLayer
from actorcomm.torch.parallel.mesh import Mesh, check_mesh
from actorcomm.torch.parallel.placement import absent_from, placement_of


def split_layers(model: Any, mesh: Mesh, plan: Mapping[str, Callable[[Any, Mesh], Any]]) -> Any:
    """Replace each layer that matches a pattern with `plan[pattern](layer, mesh)`, in place.

    In a pattern such as "blocks.*.mlp.up", a star stands for any part of one name. Parameters
    keep their names. It returns the model.
    """
    check_mesh(mesh)
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module; got {type(model).__name__}")
    made: dict[Any, Any] = {}  # A layer can stand in several places.
    for name, make in _choose(model, plan).items():
        if (layer := model.get_submodule(name)) not in made:
            try:
                made[layer] = make(layer, mesh)
            except InvalidArgument as error:
                raise InvalidArgument(f"{name}: {error}") from None
        model.set_submodule(name, made[layer])
    for name, module in model.named_modules():
        _check_ties(name, module)
        is_encoder = isinstance(module, nn.TransformerEncoder)
        if is_encoder and any(isinstance(each, SplitLayer) for each in module.modules()):
            module.use_nested_tensor = False  # Collectives take only dense tensors.
    return model


def _choose(model: Any, plan: object) -> dict[str, Any]:
    if not isinstance(plan, Mapping) or not all(
        isinstance(pattern, str) and callable(make) for pattern, make in plan.items()
    ):
        raise InvalidArgument(
            f'plan must be a dict such as {{"blocks.*.up": ColumnLinear}}; got {plan!r}'
        )
    chosen: dict[str, Any] = {}
    for pattern, make in plan.items():
        if not (names := [*_matches(model, pattern.split("."))]):
            known = [name for name, each in model.named_modules() if [*each.parameters(False)]]
            raise InvalidArgument(
                f"no layer matches {pattern!r}. A star stands for one name, without dots. "
                f"The model has {', '.join(known[:20])}{', ...' * (len(known) > 20)}"
            )
        for name in filter(None, names):
            if name in chosen:
                raise InvalidArgument(f"{name} matches both {pattern!r} and an earlier pattern")
            chosen[name] = make
    return chosen


def _matches(module: Any, pattern: list[str], path: tuple[str, ...] = ()) -> Iterator[str | None]:
    """None stands for what may match on a rank of another stage, or with other experts."""
    if not pattern:
        yield ".".join(path)
        return
    if any(fnmatchcase(name, pattern[0]) for name in absent_from(module)):
        yield None
    for name, child in module._modules.items():
        if child is not None and fnmatchcase(name, pattern[0]):
            yield from _matches(child, pattern[1:], (*path, name))


def _check_ties(path: str, module: Any) -> None:
    for name, parameter in module.named_parameters(path, recurse=False):
        if placement_of(parameter).cut is not None and not isinstance(module, SplitLayer):
            raise InvalidArgument(
                f"{name} is tied to a weight that is now split, and its own layer is not. Build "
                "the model again, and name both layers or neither. An output layer that is tied "
                "to a SplitEmbedding takes partial(ColumnLinear, join=True)."
            )
