"""`spawn()`: a function on ranks of this host."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from actorcomm.arrays.device_names import parse_device
from actorcomm.cluster.secret import SECRET_VARIABLE, find_secret
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.node.options import DEFAULT_RESTARTS, NodeOptions
from actorcomm.spawning.child import ChildNode, show, terminals
from actorcomm.spawning.outcome import conclude
from actorcomm.spawning.papers import Charter
from actorcomm.spawning.program import ConnectOptions
from actorcomm.spawning.task import pack


def spawn(
    fn: Callable[..., Any],
    n: int,
    *,
    restarts: int = DEFAULT_RESTARTS,
    restart_all: bool = False,
    min_ranks: int | None = None,
    devices: Iterable[str | int] | None = None,
    **options: Unpack[ConnectOptions],
) -> list[Any]:
    """Run `fn` on `n` supervised ranks of this host, and return their results in order of rank.

    `fn` is blocking or async. It either takes a communicator, which `connect(**options)` opens,
    or takes nothing and connects by itself. The other options are those of `actorcomm run`.
    A rank that the job has gone on without is left out. If the job fails, this raises `JobFailed`.
    """
    n, restarts, min_ranks = check_counts(n, restarts, min_ranks)
    if isinstance(devices, str) or not isinstance(devices, Iterable | None):
        raise InvalidArgument(f'devices must be a list, such as [0, 1, "cpu"]; got {devices!r}')
    named = tuple(parse_device("each of devices", each) for each in devices or ())
    NodeOptions((), n, devices=named)  # It checks them.
    charter = Charter(n, restarts, min_ranks, named, start_ranks=n, restart_all=bool(restart_all))
    task = pack(fn, options, "spawn")
    variables = {SECRET_VARIABLE: find_secret()}
    with contextlib.closing(ChildNode(charter, task, variables, inherits=terminals())) as node:
        try:
            _follow(node)
        finally:
            node.stop()
            _follow(node)
        report = node.report()
    return conclude(*report)


def check_counts(n: int, restarts: int, min_ranks: int | None) -> tuple[int, int, int | None]:
    n = require_count("n", n, 1)
    if min_ranks is not None and (min_ranks := require_count("min_ranks", min_ranks, 1)) > n:
        raise InvalidArgument(f"min_ranks is {min_ranks}, but n is only {n}")
    return n, require_count("restarts", restarts, 0), min_ranks


def _follow(node: ChildNode) -> None:
    while not node.has_ended:
        show(node.read())
