"""The faults that a simulation can be given. `at` is a virtual time; a past one means now."""

import math
from dataclasses import KW_ONLY, dataclass

from actorcomm.errors import require_count, require_number
from actorcomm.schedules.network import Link, Pair
from actorcomm.testing.network import check_link, check_pair


@dataclass(frozen=True)
class Kill:
    """Ends the rank's process as SIGKILL does.

    With `during`, it dies at a seeded random point inside its next so many collectives.
    """

    rank: int
    _: KW_ONLY
    at: float = 0.0
    during: int | None = None

    def __post_init__(self) -> None:
        require_count("rank", self.rank, 0)
        require_number("at", self.at, 0)
        if self.during is not None:
            require_count("during", self.during, 1)


@dataclass(frozen=True)
class Freeze:
    """Stops the rank's process as SIGSTOP does. It is removed if that lasts `failure_timeout`."""

    rank: int
    _: KW_ONLY
    at: float = 0.0
    seconds: float = math.inf

    def __post_init__(self) -> None:
        require_count("rank", self.rank, 0)
        require_number("at", self.at, 0)
        require_number("seconds", self.seconds, 0)


@dataclass(frozen=True)
class SetLink:
    """Changes the link between two nodes, for all that is sent from then on."""

    nodes: Pair
    link: Link
    _: KW_ONLY
    at: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", check_pair(self.nodes))
        check_link("link", self.link)
        require_number("at", self.at, 0)


Fault = Kill | Freeze | SetLink
