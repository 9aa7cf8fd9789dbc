"""From what a tree file says to what runs: supervisors, children, and a node's options."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from actorcomm.actors import Child, Pool, Supervisor
from actorcomm.actors.actor import Builder
from actorcomm.arrays.device_names import parse_device
from actorcomm.cluster.addresses import parse_address, parse_host, parse_local_port, parse_ports
from actorcomm.cluster.etcd.url import is_url, parse_url
from actorcomm.config import (
    ActorSpec,
    ChildSpec,
    NestedSpec,
    PoolSpec,
    RanksSpec,
    SupervisorSpec,
    Tree,
)
from actorcomm.config.wording import at_key, mistake
from actorcomm.errors import InvalidArgument
from actorcomm.node.finding import find_actor, find_command
from actorcomm.node.options import NodeOptions
from actorcomm.protocol.joining import NodeTerms

RanksChild = Callable[[RanksSpec], Child]


def build_supervisor(
    spec: SupervisorSpec, folder: str | Path, ranks_child: RanksChild | None = None
) -> Supervisor:
    """It imports the actors, and starts nothing. `ranks_child` makes the child that has ranks."""
    return Supervisor(**_supervisor_kwargs(spec, folder, ranks_child))


def build_children(
    specs: Iterable[ChildSpec], folder: str | Path, ranks_child: RanksChild | None = None
) -> list[Child]:
    """`folder` goes first on `sys.path` and stays there, since actors may import later too."""
    return [_build(spec, Path(folder), ranks_child) for spec in specs]


def _supervisor_kwargs(
    spec: SupervisorSpec, folder: str | Path, ranks_child: RanksChild | None
) -> dict[str, Any]:
    children = build_children(spec.children, folder, ranks_child)
    keys = ("strategy", "max_restarts", "period", "auto_shutdown", "dead_letters")
    return {"children": children, **_pick(spec, *keys)}


def _build(spec: ChildSpec, folder: Path, ranks_child: RanksChild | None) -> Child:
    match spec:
        case ActorSpec():
            return _child(spec, find_actor(spec, folder), spec.kwargs)
        case NestedSpec():
            kwargs = _supervisor_kwargs(spec.supervisor, folder, ranks_child)
            return _child(spec, Supervisor, kwargs)
        case PoolSpec(template=template):
            actor = find_actor(template, folder, is_template=True)
            kwargs = _pick(spec, "max_restarts", "period", "auto_shutdown")
            return _child(
                spec, Pool, kwargs | {"template": _child(template, actor, template.kwargs)}
            )
    if ranks_child is None:
        raise mistake(at_key(spec.where, "ranks"), "only a node can start ranks.")
    return ranks_child(spec)


def _child(spec: ChildSpec, actor: Builder, kwargs: Mapping[str, Any]) -> Child:
    keys = ("restart", "shutdown", "significant", "backoff", "max_backoff", "mailbox")
    return Child(spec.name, actor, kwargs=kwargs, **_pick(spec, *keys))


def _pick(spec: object, *keys: str) -> dict[str, Any]:
    return {key: getattr(spec, key) for key in keys}


def node_options(tree: Tree) -> NodeOptions | None:
    """None for a node with no ranks, peers or log options. The command is for `tree.folder`."""
    node, group = tree.node, tree.ranks
    # One rank stands in until the peers are known, since a node alone must have some.
    options = NodeOptions((), 1)

    def take(where: str, key: str, value: Any, parse: Any = None, field: str = "") -> None:
        """One key at a time, so that a refusal is known to be about that one."""
        nonlocal options
        if value is None:
            return
        try:
            parsed = value if parse is None else parse(key, value)
            options = dataclasses.replace(options, **{field or key: parsed})
        except InvalidArgument as error:
            raise mistake(at_key(where, key), _without_flags(key, str(error))) from None

    take(node.where, "listen", node.listen, partial(parse_address, to_listen=True))
    take(node.where, "join", node.join, parse_url, field="etcd")
    peers = [entry for entry in node.join if not is_url(entry)]
    take(node.where, "join", peers or None, _for_each(parse_address))
    if options.etcd is not None and group is None:
        raise mistake(at_key(node.where, "join"), "etcd is for a node whose tree has ranks.")
    has_peers = node.listen is not None or bool(node.join)
    if group is not None:
        take(group.where, "ranks", group.ranks)
        take(group.where, "restarts", group.restarts)
        take(group.where, "devices", group.devices or None, _for_each(parse_device))
    elif has_peers:
        options = dataclasses.replace(options, ranks=0)
    take(node.where, "advertise", node.advertise, parse_host)
    take(node.where, "ports", node.ports, parse_ports)
    take(node.where, "min_ranks", node.min_ranks)
    take(node.where, "start_ranks", node.start_ranks)
    take(node.where, "join_timeout", node.join_timeout)
    terms = NodeTerms(node.tls, node.node_timeout, restart_all=bool(group and group.restart_all))
    take(node.where, "node_timeout", terms, field="terms")

    def in_folder(key: str, path: str) -> str:
        return str(tree.folder / path)

    take(node.where, "metrics", node.metrics, parse_local_port)
    take(node.where, "trace", node.trace, in_folder)
    take(node.where, "log_format", node.log_format)
    take(node.where, "log_dir", node.log_dir, in_folder)
    for key in "metrics", "trace":
        if group is None and getattr(node, key) is not None:
            raise mistake(at_key(node.where, key), "is for a node whose tree has ranks.")
    if group is not None:
        return dataclasses.replace(options, command=find_command(group, tree.folder))
    return options if has_peers or node.log_format or node.log_dir else None


def _for_each(parse: Callable[[str, str], object]) -> Callable[[str, Iterable[str]], object]:
    return lambda key, texts: [parse(key, text) for text in texts]


def _without_flags(key: str, message: str) -> str:
    """The options' own messages speak of the flags of `actorcomm run`."""
    ours, got, theirs = message.partition("; got ")
    ours = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), ours)
    return f"{ours.replace(' -n ', ' ranks ').removeprefix(f'{key} ')}{got}{theirs}."
