"""The `[rank]` section of the node's file, as a rank gets it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from actorcomm.actors import Child
from actorcomm.cluster.environment import Lodging, find_lodging

# What a rank goes by where neither the file nor the call of connect() says.
RANK_DEFAULTS: dict[str, Any] = {
    "strategy": "one_for_one",
    "max_restarts": 1000,  # A restart costs no result, so only a loop of crashes is worth an end.
    "period": 1.0,
    "on_failure": "raise",
    "transport": "auto",
    "failure_timeout": 5.0,
    "op_timeout": 1800.0,
}


class Section(msgspec.Struct, frozen=True):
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
    from actorcomm.config import rank_from_json  # Most ranks have no file, and start sooner.

    spec, children = rank_from_json(lodging.section), []
    if spec.children:
        from actorcomm.node.building import (
            build_children,
        )  # Most ranks need none of the node's code.

        children = build_children(spec.children, lodging.folder)
    given = {key: value for key in RANK_DEFAULTS if (value := getattr(spec, key)) is not None}
    return Section(RANK_DEFAULTS | given, children, lodging)
