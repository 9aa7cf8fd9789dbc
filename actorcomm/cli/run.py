"""`actorcomm run`."""

import difflib
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, cast

import typer

from actorcomm.arrays.device_names import parse_device
from actorcomm.cluster.addresses import (
    DEFAULT_PORT,
    parse_address,
    parse_host,
    parse_local_port,
    parse_ports,
)
from actorcomm.cluster.etcd.url import parse_url
from actorcomm.errors import InvalidArgument
from actorcomm.node import NodeOptions, run_node
from actorcomm.node.log_lines import LogFormat
from actorcomm.node.options import DEFAULT_JOIN_TIMEOUT_S, DEFAULT_RESTARTS
from actorcomm.protocol.joining import NodeTerms


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="What each rank runs.")
    ],
    ranks: Annotated[
        int, typer.Option("--ranks", "-n", help="How many ranks to start on this host.")
    ] = 1,
    restarts: Annotated[
        int, typer.Option(help="How often each rank may be replaced, or all may start again.")
    ] = DEFAULT_RESTARTS,
    restart_all: Annotated[
        bool,
        typer.Option(
            "--restart-all",
            help="After a failure that the job cannot heal in place, stop all ranks and start "
            "them again, as torchrun does.",
        ),
    ] = False,
    master_port: Annotated[
        int | None,
        typer.Option(
            metavar="PORT", min=1, max=65535, help="The ranks' MASTER_PORT.  [default: a free one]"
        ),
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="0,1,cpu,...", help="Each rank's device.  [default: the GPUs in turn]"
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help=f"Let other nodes join here. The port is {DEFAULT_PORT} if left out.",
        ),
    ] = None,
    join: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT,...",
            help="Join the job of any of these nodes, or meet at etcd://HOST:PORT/JOB.",
        ),
    ] = None,
    min_ranks: Annotated[
        int | None,
        typer.Option(help="Wait whenever the job has fewer ranks than this."),
    ] = None,
    start_ranks: Annotated[
        int | None,
        typer.Option(help="Start once the job has this many ranks.  [default: --min-ranks, or -n]"),
    ] = None,
    shutdown: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long ranks get to stop after a signal.  [default: 60 to drain, or else 5]",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Where other nodes reach this host."),
    ] = None,
    ports: Annotated[
        str | None,
        typer.Option(metavar="LOW-HIGH", help="The ports that this node may pick to listen on."),
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Encrypt payloads between nodes.")] = False,
    join_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for other nodes to start.")
    ] = DEFAULT_JOIN_TIMEOUT_S,
    node_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="When to go on without a silent node.  [default: the ranks' failure_timeout]",
        ),
    ] = None,
    trace: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write a trace of the whole job, for Perfetto."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Serve metrics for Prometheus, on loopback by default."
        ),
    ] = None,
    log_format: Annotated[
        str, typer.Option(metavar="text|json", help="With json, each line is one object.")
    ] = "text",
    log_dir: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Also write a log file for each rank, and the node's."),
    ] = None,
) -> None:
    """Run a Python script, or `-m MODULE`, as supervised ranks on one host or several."""
    if command[0] == "-m":
        _check_module(command[1:])
    else:
        _check_script(command[0])
    peers = [entry.strip() for entries in join or () for entry in entries.split(",")]
    if (etcd := parse_url("--join", join or ())) and len(join or ()) > 1:
        raise InvalidArgument("--join takes either etcd or the addresses of nodes, not both")
    options = NodeOptions(
        [sys.executable, *command],
        ranks,
        restarts,
        listen=None if listen is None else parse_address("--listen", listen, to_listen=True),
        join=[parse_address("--join", peer) for peer in peers if not etcd],
        etcd=etcd,
        min_ranks=min_ranks,
        start_ranks=start_ranks,
        shutdown=shutdown,
        advertise=None if advertise is None else parse_host("--advertise", advertise),
        ports=None if ports is None else parse_ports("--ports", ports),
        join_timeout=join_timeout,
        trace=trace,
        metrics=None if metrics is None else parse_local_port("--metrics", metrics),
        log_format=cast(LogFormat, log_format),
        log_dir=log_dir,
        terms=NodeTerms(tls, node_timeout, restart_all=restart_all),
        env={} if master_port is None else {"MASTER_PORT": str(master_port)},
        devices=[parse_device("each of --devices", each) for each in devices.split(",")]
        if devices is not None
        else (),
    )
    raise typer.Exit(run_node(options))


def _check_module(words: list[str]) -> None:
    if not words:
        raise InvalidArgument("-m needs the name of a module")
    # Only the top package is looked for, since looking deeper would run its code in the node.
    package = words[0].partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise InvalidArgument(f"there is no module {words[0]!r}, installed or in this folder")


def _check_script(name: str) -> None:
    if name.startswith("-"):
        raise InvalidArgument(f"there is no option {name}; see `actorcomm run --help`")
    script = Path(name)
    if script.is_file() or (script / "__main__.py").is_file():
        return
    if script.name.startswith("python"):
        remedy = "leave out `python`, and name only the script"
    else:
        siblings = [str(path) for path in script.parent.glob("*.py")]
        close = difflib.get_close_matches(name, siblings, n=1)
        remedy = f"did you mean {close[0]}?" if close else "check the path, or use -m for a module"
    raise InvalidArgument(f"there is no script {name!r} in {os.getcwd()}; {remedy}")
