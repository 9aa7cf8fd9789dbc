"""Supervision-tree files: their schema, and a reader that imports none of the user's code."""

from actorcomm.config.handover import rank_from_json, rank_to_json
from actorcomm.config.reader import read_tree
from actorcomm.config.schema import (
    ActorSpec,
    ChildSpec,
    NestedSpec,
    NodeSpec,
    PoolSpec,
    RankSpec,
    RanksSpec,
    SupervisorSpec,
    Tree,
    json_schema,
)

__all__ = [
    "ActorSpec",
    "ChildSpec",
    "NestedSpec",
    "NodeSpec",
    "PoolSpec",
    "RankSpec",
    "RanksSpec",
    "SupervisorSpec",
    "Tree",
    "json_schema",
    "rank_from_json",
    "rank_to_json",
    "read_tree",
]
