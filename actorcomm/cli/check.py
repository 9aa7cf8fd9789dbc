"""`actorcomm check`."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from actorcomm.actors.slot import DEFAULT_SHUTDOWN_S
from actorcomm.config import (
    ActorSpec,
    ChildSpec,
    NestedSpec,
    PoolSpec,
    RanksSpec,
    Tree,
    json_schema,
    read_tree,
)
from actorcomm.config.forms import Choice, Time
from actorcomm.config.schema import walk
from actorcomm.config.tables import Spec, keys_of
from actorcomm.config.wording import spell
from actorcomm.errors import InvalidArgument, printable
from actorcomm.node.building import build_children, node_options
from actorcomm.node.options import NodeOptions
from actorcomm.rank.section import RANK_DEFAULTS

WIDTH = 100

_FOR_PEERS = ("tls", "min_ranks", "start_ranks", "join_timeout", "node_timeout")


def check(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", readable=False)] = None,
    no_import: Annotated[
        bool, typer.Option("--no-import", help="Do not import the actors, so run none of its code.")
    ] = False,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print a JSON Schema of such files, for editors.")
    ] = False,
) -> None:
    """Validate a supervision-tree file and print its tree. Nothing is started."""
    if schema == (file is not None):
        raise InvalidArgument("give either a file, as in `actorcomm check tree.toml`, or --schema")
    if file is None:
        print(json.dumps(json_schema(), indent=2))
        return
    tree = read_tree(file)
    options = node_options(tree)
    if not no_import:
        children = walk([*tree.supervisor.children, *tree.rank.children])
        leaves = [child for child in children if isinstance(child, ActorSpec | PoolSpec)]
        with contextlib.redirect_stdout(sys.stderr):  # A module may print.
            build_children(leaves, tree.folder)
    verdict = "is valid, but its actors were not imported" if no_import else "is valid"
    lines = [*_outline(tree, options), f"{printable(tree.path)} {verdict}."]
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _outline(tree: Tree, options: NodeOptions | None) -> Iterator[str]:
    yield "node" if tree.node.name is None else f"node {spell(tree.node.name)}"
    if options is not None and (options.listen or options.join or options.etcd):
        yield from _settings(
            tree.node,
            "  ",
            listen=options.listen and str(options.listen),
            join=[str(peer) for peer in (options.etcd, *options.join) if peer],
            start_ranks=options.ranks_to_start,
            join_timeout=options.join_timeout,
            node_timeout=options.terms.node_timeout,
        )
    else:
        yield from filter(str.strip, _settings(tree.node, "  ", **dict.fromkeys(_FOR_PEERS)))
    yield "supervisor"
    yield from _settings(tree.supervisor, "  ")
    yield from _branches(tree.supervisor.children, "  ", options)
    if tree.ranks is None and not _given(tree.rank):
        return
    yield "rank" if tree.ranks else "rank (unused, since no child has ranks)"
    yield from _settings(tree.rank, "  ", **RANK_DEFAULTS | _given(tree.rank))
    yield from _branches(tree.rank.children, "  ", options)


def _branches(
    children: Sequence[ChildSpec], indent: str, options: NodeOptions | None
) -> Iterator[str]:
    for child in children:
        yield f"{indent}- {spell(child.name)}, {child.noun}"
        below = indent + "    "
        if isinstance(child, RanksSpec):
            assert options is not None
            effective = {key: getattr(options, key) for key in ("command", "restarts", "devices")}
            yield from _settings(child, below, **effective)
            continue
        shutdown = DEFAULT_SHUTDOWN_S if isinstance(child, ActorSpec) else math.inf
        yield from _settings(child, below, **{"shutdown": shutdown} | _given(child))
        if isinstance(child, NestedSpec):
            yield from _settings(child.supervisor, below)
            yield from _branches(child.supervisor.children, below, options)
        elif isinstance(child, PoolSpec):
            yield from _branches([child.template], below, options)


def _given(spec: Spec) -> dict[str, object]:
    values = {key: getattr(spec, key, None) for key in keys_of(type(spec))}
    return {key: value for key, value in values.items() if value not in (None, ())}


def _settings(spec: Spec, indent: str, /, **effective: object) -> Iterator[str]:
    """Its keys that have a value, packed into lines."""
    values, line = _given(spec) | effective, ""
    if not values.get("backoff"):
        values |= {"backoff": None, "max_backoff": None}
    keys = keys_of(type(spec))
    for name in sorted(keys, key=lambda name: not keys[name].is_required):
        if name in ("name", "children", "template") or values.get(name) in (None, (), [], {}):
            continue
        value, form = values[name], keys[name].form
        if isinstance(form, Time):
            text = "infinity" if value == math.inf else f"{value:.15g}s"
        else:
            text = str(value) if isinstance(form, Choice) else spell(value)
        if line and len(indent + line + name + text) + len(",  = ,") > WIDTH:
            yield f"{indent}{line},"
            line = ""
        line += f"{', ' if line else ''}{name} = {text}"
    yield indent + line
