"""The rules that tie keys together, which a supervisor would otherwise enforce as it starts."""

from collections.abc import Sequence

from actorcomm.config.handover import MAX_HANDOVER_BYTES, rank_to_json
from actorcomm.config.schema import (
    ChildSpec,
    NestedSpec,
    PoolSpec,
    RanksSpec,
    SupervisorSpec,
    Tree,
    walk,
)
from actorcomm.config.wording import at_key, brief, listing, mistake, nearest

TAKEN_IN_A_RANK = ("communicator", "compressor", "optimizer", "heartbeat")


def check_tree(tree: Tree) -> None:
    _check_supervisor(tree.supervisor)
    groups = [child for child in walk(tree.supervisor.children) if isinstance(child, RanksSpec)]
    if len(groups) > 1:
        problem = f"only one child of a file may have ranks, and {brief(groups[0].name)} does"
        raise mistake(at_key(groups[1].where, "ranks"), f"{problem}. Start another node for these.")
    for child in walk(tree.rank.children):
        if isinstance(child, RanksSpec):
            problem = "a rank cannot have ranks. Move this child to [[supervisor.children]]."
            raise mistake(at_key(child.where, "ranks"), problem)
    for child in tree.rank.children:
        if child.name in TAKEN_IN_A_RANK:
            problem = f"each rank has its own {listing(TAKEN_IN_A_RANK)}. Choose another name."
            raise mistake(at_key(child.where, "name"), problem)
        if child.significant:
            problem = "no child can end a rank's own tree. Remove this key."
            raise mistake(at_key(child.where, "significant"), problem)
    _check_children(tree.rank.children, "never")
    if len(rank_to_json(tree.rank)) > MAX_HANDOVER_BYTES:
        problem = f"takes more than the {MAX_HANDOVER_BYTES:,} bytes that a rank can be handed"
        raise mistake(tree.rank.where, f"{problem}. Move large kwargs to a file.")


def _check_supervisor(supervisor: SupervisorSpec) -> None:
    _check_children(supervisor.children, supervisor.auto_shutdown)
    names = [child.name for child in supervisor.children]
    if (name := supervisor.dead_letters) is not None and name not in names:
        problem = f"must name one of this supervisor's children ({listing(map(brief, names))})"
        place = at_key(supervisor.where, "dead_letters")
        raise mistake(place, f"{problem}; got {brief(name)}.{nearest(name, names)}")


def _check_children(children: Sequence[ChildSpec], auto_shutdown: str) -> None:
    numbers: dict[str, int] = {}
    for number, child in enumerate(children):
        if (first := numbers.setdefault(child.name, number)) != number:
            problem = f"children[{first}] is named {brief(child.name)} too. Rename one."
            raise mistake(at_key(child.where, "name"), problem)
        _check_child(child, auto_shutdown)


def _check_child(child: ChildSpec, auto_shutdown: str) -> None:
    if child.significant and child.restart == "permanent":
        raise mistake(
            at_key(child.where, "significant"),
            "a permanent child never ends, so it cannot be significant. "
            'Set its restart to "transient" or "temporary".',
        )
    if child.significant and auto_shutdown == "never":
        raise mistake(
            at_key(child.where, "significant"),
            'has no effect while its supervisor\'s auto_shutdown is "never". '
            'Set that to "any_significant" or "all_significant".',
        )
    if child.backoff > child.max_backoff:
        problem = f"{child.backoff:g} s is above max_backoff, which is {child.max_backoff:g} s"
        raise mistake(at_key(child.where, "backoff"), f"{problem}. Raise that too.")
    if isinstance(child, NestedSpec):
        _check_supervisor(child.supervisor)
    elif isinstance(child, PoolSpec):
        _check_child(child.template, child.auto_shutdown)
    elif isinstance(child, RanksSpec) and len(child.devices) not in (0, child.ranks):
        problem = f"lists {len(child.devices)} for {brief(child.ranks)} ranks"
        raise mistake(at_key(child.where, "devices"), f"{problem}. List one for each rank.")
