"""The node that `actorcomm node` starts from a tree file."""

import dataclasses
import io
import sys
from collections.abc import Iterable
from functools import partial

from actorcomm.actors import Child
from actorcomm.cluster.environment import Lodging
from actorcomm.config import ChildSpec, NestedSpec, RanksSpec, Tree, rank_to_json, read_tree
from actorcomm.node.building import build_supervisor, node_options
from actorcomm.node.job import JobRunner
from actorcomm.node.launch import default_name, open_console, prepare, serve, stopping_signals
from actorcomm.node.life import Setup
from actorcomm.node.options import NodeOptions
from actorcomm.node.process import spawn_rank


def run_file(path: str) -> int:
    """Returns the node's exit code. Every mistake in the file is raised before anything starts."""
    tree = read_tree(path)
    name, options = tree.node.name or default_name(), node_options(tree) or NodeOptions((), 1)
    with open_console(name, options) as console:
        return _run_tree(tree, prepare(name, options, console))


def _run_tree(tree: Tree, setup: Setup) -> int:
    job = None
    if (group := tree.ranks) is not None:
        options = _for_ranks(setup, group, tree)
        job = JobRunner(options, setup.console, partial(spawn_rank, options, setup.console))

    def ranks_child(spec: RanksSpec) -> Child:
        assert job is not None
        return job.child(
            _path_of(spec, tree.supervisor.children),
            spec.restart,
            spec.significant,
            backoff=spec.backoff,
            max_backoff=spec.max_backoff,
            mailbox=spec.mailbox,
        )

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What actors print is a log.
    top = build_supervisor(tree.supervisor, tree.folder, ranks_child)
    return serve(setup, top, job, stopping_signals())


def _for_ranks(setup: Setup, group: RanksSpec, tree: Tree) -> NodeOptions:
    options, folder = setup.options, str(tree.folder)
    peers = tuple(map(str, (setup.address_from_here, *options.join)))
    lodging = Lodging(rank_to_json(tree.rank), folder, peers, options.line_timeout)
    return dataclasses.replace(
        options,
        folder=folder,
        env=group.env | lodging.to_environment(),
        shutdown=group.shutdown,
    )


def _path_of(wanted: RanksSpec, children: Iterable[ChildSpec]) -> str:
    for child in children:
        if child is wanted:
            return child.name
        if isinstance(child, NestedSpec) and (rest := _path_of(wanted, child.supervisor.children)):
            return f"{child.name}/{rest}"
    return ""
