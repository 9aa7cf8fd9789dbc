"""`actorcomm.ray.run()`: its arguments, and the cluster that it finds."""

import importlib
import math
import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from actorcomm.cluster.secret import SECRET_VARIABLE
from actorcomm.errors import (
    InvalidArgument,
    Unavailable,
    install_command,
    require_count,
    require_number,
)
from actorcomm.node.options import (
    DEFAULT_JOIN_TIMEOUT_S,
    DEFAULT_RESTARTS,
    LONGEST_TIMEOUT_S,
    SHORTEST_TIMEOUT_S,
    NodeOptions,
)
from actorcomm.protocol.coordinator import MAX_RANKS
from actorcomm.ray.placement import Resources, share_out
from actorcomm.spawning.local import check_counts
from actorcomm.spawning.outcome import conclude
from actorcomm.spawning.papers import Charter
from actorcomm.spawning.program import ConnectOptions
from actorcomm.spawning.task import pack


def run(
    fn: Callable[..., Any],
    n: int,
    *,
    cpus_per_rank: float = 1,
    gpus_per_rank: float = 0,
    resources_per_rank: Mapping[str, float] | None = None,
    ranks_per_node: int | None = None,
    restarts: int = DEFAULT_RESTARTS,
    restart_all: bool = False,
    min_ranks: int | None = None,
    join_timeout: float = DEFAULT_JOIN_TIMEOUT_S,
    tls: bool = False,
    **options: Unpack[ConnectOptions],
) -> list[Any]:
    """As `actorcomm.spawn`, on the cluster of `ray.init()`. Lost nodes are replaced too.

    Ranks go to the fewest machines that hold them, but to two if there are, or to each at most
    `ranks_per_node`. Unless Ray places all within `join_timeout`, this raises `Unavailable`.
    """
    n, restarts, min_ranks = check_counts(n, restarts, min_ranks)
    if n > MAX_RANKS:
        raise InvalidArgument(f"a job has at most {MAX_RANKS} ranks; got {n}")
    if ranks_per_node is not None:
        ranks_per_node = require_count("ranks_per_node", ranks_per_node, 1)
        NodeOptions((), ranks_per_node)  # It checks the upper limit.
    per_rank = _check_resources(cpus_per_rank, gpus_per_rank, resources_per_rank)
    timeout = require_number("join_timeout", join_timeout, SHORTEST_TIMEOUT_S)
    charter = Charter(
        0,
        restarts,
        min_ranks,
        start_ranks=n,
        join_timeout=min(timeout, LONGEST_TIMEOUT_S),
        tls=bool(tls),
        restart_all=bool(restart_all),
    )
    task = pack(fn, options, "ray.run")
    machines = {each["NodeID"]: each["Resources"] for each in _load_ray().nodes() if each["Alive"]}
    from actorcomm.ray.fleet import Fleet

    # Ray carries it to the workers, so the user's lasting one stays in its file.
    variables = {SECRET_VARIABLE: os.environ.get(SECRET_VARIABLE) or secrets.token_hex(32)}
    shares = share_out(n, per_rank, machines, ranks_per_node)
    return conclude(*Fleet(charter, task, per_rank, variables).run(shares))


def _check_resources(cpus: float, gpus: float, others: Resources | None) -> Resources:
    if not isinstance(others := others or {}, Mapping) or not all(
        isinstance(name, str) and name not in ("CPU", "GPU") for name in others
    ):
        raise InvalidArgument(
            'resources_per_rank is for custom resources, such as {"fast_disk": 1}, and not for '
            f"CPU or GPU; got {others!r}"
        )
    given = [("CPU", "cpus_per_rank", cpus), ("GPU", "gpus_per_rank", gpus)]
    given += [(name, f"resources_per_rank[{name!r}]", amount) for name, amount in others.items()]
    per_rank = {}
    for name, option, amount in given:
        per_rank[name] = require_number(option, amount, 0)
        if math.isinf(per_rank[name]):
            raise InvalidArgument(f"{option} must be finite")
    if per_rank["GPU"] > 1:
        raise InvalidArgument(f"a rank has one GPU, so gpus_per_rank is at most 1; got {gpus!r}")
    return per_rank


def _load_ray() -> Any:
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        cause = "it is not installed" if error.name == "ray" else f"it does not load: {error}"
        raise Unavailable(
            f"actorcomm.ray needs Ray, and {cause}. Run {install_command('ray')}."
        ) from None
    if not ray.is_initialized():
        raise InvalidArgument("call ray.init() first, which says what cluster to use")
    return ray
