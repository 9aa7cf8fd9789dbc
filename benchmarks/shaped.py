"""Collectives over links shaped with `tc`: `python -m benchmarks.shaped`, as root."""

import sys
from typing import Annotated

import typer

from actorcomm.cli.bench import options
from actorcomm.cli.bench.placement import Placement, Site
from actorcomm.cli.bench.session import run_session
from actorcomm.cli.bench.work import MAX_RANKS
from actorcomm.errors import ActorcommError, InvalidArgument
from tests import namespaces

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def shaped(
    hosts: Annotated[int, typer.Option(min=2, help="Network namespaces, with a node each.")] = 2,
    ranks_per_host: Annotated[int, typer.Option(min=1)] = 1,
    rate: Annotated[float, typer.Option(min=0.001, help="Of each link, in Gbit/s.")] = 1.0,
    only: options.Only = "all-reduce,broadcast,all-gather,reduce-scatter,all-to-all",
    sizes: options.Sizes = "1MiB,25MiB",
    rounds: options.Rounds = 5,
    peers: options.Peers = None,
    algorithms: options.Algorithms = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time collectives between hosts, and show what share of the line rate each one reaches."""
    if hosts * ranks_per_host > MAX_RANKS:
        raise InvalidArgument(f"the most is {MAX_RANKS} ranks; lower --hosts or --ranks-per-host")
    if reason := namespaces.why_unavailable():
        raise ActorcommError(reason)
    with namespaces.network(hosts) as network:
        for host in network:
            host.shape(rate * 1e9)
        sites = [Site(ranks_per_host, host.address, host.prefix) for host in network]
        placement = Placement(sites, interface=namespaces.LINK, bits_per_second=rate * 1e9)
        run_session(placement, only, sizes, rounds, peers, algorithms, as_json, plot)


if __name__ == "__main__":
    try:
        app()
    except ActorcommError as error:
        print(f"benchmarks.shaped: {error}", file=sys.stderr)
        sys.exit(2)
