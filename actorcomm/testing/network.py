"""What the simulated links cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from actorcomm.errors import InvalidArgument, require_count, require_number
from actorcomm.schedules.network import Link, Pair, pair

DEFAULT_WITHIN = Link(10e-6, 4e9)
DEFAULT_BETWEEN = Link(100e-6, 1.25e9)


@dataclass(frozen=True, kw_only=True)
class Network:
    """The links `within` each node of a simulation, and `between` any two.

    `pairs` overrides the link between two nodes, or with one node twice, within it. All ranks of
    a node share its uplink, which is as fast as its fastest link to another node.
    """

    within: Link = DEFAULT_WITHIN
    between: Link = DEFAULT_BETWEEN
    pairs: Mapping[Pair, Link] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_link("within", self.within)
        check_link("between", self.between)
        if not isinstance(self.pairs, Mapping):
            raise InvalidArgument(f"pairs must be as {{(0, 1): Link(...)}}; got {self.pairs!r}")
        pairs = {check_pair(ends): check_link("each link", v) for ends, v in self.pairs.items()}
        object.__setattr__(self, "pairs", pairs)


def check_link(what: str, link: object) -> Link:
    if not isinstance(link, Link):
        raise InvalidArgument(f"{what} must be a Link(latency, bandwidth); got {link!r}")
    if require_number("latency", link.latency, 0) == math.inf:
        raise InvalidArgument("latency must be finite; partitions are not simulated")
    require_number("bandwidth", link.bandwidth, 0, above=True)
    return link


def check_pair(nodes: object) -> Pair:
    if not isinstance(nodes, tuple | list) or len(nodes) != 2:
        raise InvalidArgument(f"a link is named by two nodes, as (0, 1); got {nodes!r}")
    return pair(*(require_count("a node", node, 0) for node in nodes))
