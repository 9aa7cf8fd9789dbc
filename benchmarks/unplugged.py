"""`actorcomm bench recovery` on hosts that are really unplugged: `python -m benchmarks.unplugged`.

It needs root.
"""

import contextlib
import sys

import typer

from actorcomm.cli.bench import options
from actorcomm.cli.bench.placement import Placement, Site
from actorcomm.cli.bench.recovery import command
from actorcomm.cli.bench.recovery.lineup import FEWEST_HOSTS, Stage
from actorcomm.errors import ActorcommError
from actorcomm.protocol.messages import DEFAULT_FAILURE_TIMEOUT_S
from tests import namespaces

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def unplugged(
    faults: command.Faults = None,
    size: command.Size = command.SIZE,
    timeout: command.Timeout = DEFAULT_FAILURE_TIMEOUT_S,
    rounds: command.Rounds = command.ROUNDS,
    peer_rounds: command.PeerRounds = 1,
    peers: command.Peers = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time the stalls of a job of three hosts, each a network namespace."""
    if reason := namespaces.why_unavailable():
        raise ActorcommError(reason)
    with namespaces.network(FEWEST_HOSTS + 1) as [*hosts, spare]:

        @contextlib.contextmanager
        def unplug(number):
            hosts[number].unplug()
            yield
            hosts[number].plug()

        sites = [Site(1, host.address, host.prefix) for host in hosts]
        placement = Placement(sites, interface=namespaces.LINK)
        stage = Stage(placement, Site(0, spare.address, spare.prefix), unplug)
        command.compare(stage, faults, size, timeout, rounds, peer_rounds, peers, as_json, plot)


if __name__ == "__main__":
    try:
        app()
    except ActorcommError as error:
        print(f"benchmarks.unplugged: {error}", file=sys.stderr)
        sys.exit(2)
