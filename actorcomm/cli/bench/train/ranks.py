"""Starts a part's ranks, on one node."""

import contextlib
from collections.abc import Iterator

from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.placement import Placement


@contextlib.contextmanager
def start_ranks(
    name: str, ranks: int, module: str, *settings: object, restarts: int = 0
) -> Iterator[Crew]:
    """Each runs that `module` of this package, with the `settings` as its first arguments."""
    script = ["-m", f"{__package__}.{module}", *map(str, settings)]
    placement = Placement.on_loopback(ranks, 1, "auto")
    with placement.commands(script, restarts) as commands, Crew(name, commands) as crew:
        yield crew
