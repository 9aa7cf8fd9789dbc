"""`actorcomm bench collectives`, and the command for each one of them."""

from collections.abc import Callable

from actorcomm.cli.bench import options
from actorcomm.cli.bench.cuda import place_on_gpus
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.session import run_session
from actorcomm.errors import require_choice

RANKS = 2
SIZES = "8,64KiB,1MiB,25MiB,128MiB"
ROUNDS = 9


def collectives(
    only: options.Only = "all",
    ranks: options.Ranks = RANKS,
    sizes: options.Sizes = SIZES,
    rounds: options.Rounds = ROUNDS,
    peers: options.Peers = None,
    transport: options.Transport = "auto",
    nodes: options.Nodes = 1,
    algorithms: options.Algorithms = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
    device: options.Device = "cpu",
    api: options.Api = "own",
) -> None:
    """Time all collectives, or some, without restarting the libraries."""
    placement = Placement.on_loopback(ranks, nodes, transport)
    require_choice("--device", device, ("cpu", "cuda"))
    if device == "cuda":
        placement = place_on_gpus(placement, only, algorithms)
    run_session(placement, only, sizes, rounds, peers, algorithms, as_json, plot, api)


def command_for(name: str) -> Callable[..., None]:
    def command(
        ranks: options.Ranks = RANKS,
        sizes: options.Sizes = SIZES,
        rounds: options.Rounds = ROUNDS,
        peers: options.Peers = None,
        transport: options.Transport = "auto",
        nodes: options.Nodes = 1,
        algorithms: options.Algorithms = None,
        as_json: options.Json = False,
        plot: options.Plot = None,
        device: options.Device = "cpu",
        api: options.Api = "own",
    ) -> None:
        collectives(
            name,
            ranks,
            sizes,
            rounds,
            peers,
            transport,
            nodes,
            algorithms,
            as_json,
            plot,
            device,
            api,
        )

    return command
