"""The `[rank]` section of the node's file, as a rank gets it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actorcomm.actors import Child
from actorcomm.cluster.environment import Lodging, find_lodging
from actorcomm.config import rank_from_json
from actorcomm.config.schema import RANK_DEFAULTS


@dataclass(frozen=True, slots=True)
class Section:
    values: dict[str, Any]  # for each key of `RANK_DEFAULTS`
    children: Sequence[Child] = ()  # the user's own
    lodging: Lodging | None = None

    def choose(self, key: str, given: object = None) -> Any:
        """The script's own argument wins."""
        return self.values[key] if given is None else given


def find_section() -> Section:
    """It imports the user's actors."""
    if (lodging := find_lodging()) is None:
        return Section(RANK_DEFAULTS)
    spec, children = rank_from_json(lodging.section), []
    if spec.children:
        from actorcomm.node.building import (
            build_children,
        )  # Most ranks need none of the node's code.

        children = build_children(spec.children, lodging.folder)
    given = {key: value for key in RANK_DEFAULTS if (value := getattr(spec, key)) is not None}
    return Section(RANK_DEFAULTS | given, children, lodging)
