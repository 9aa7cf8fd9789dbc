"""`actorcomm run`. It uses argparse, since loading typer would double a node's start."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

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
from actorcomm.node.options import DEFAULT_JOIN_TIMEOUT_S, DEFAULT_RESTARTS
from actorcomm.protocol.joining import NodeTerms

parser = argparse.ArgumentParser(
    prog="actorcomm run",
    usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]...",
    description="Run a Python script, or `-m MODULE`, as supervised ranks on one host or several.",
    allow_abbrev=False,
)
_add = parser.add_argument
# All that follows the script's name, or the module's, is theirs.
_add("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]...", help="What each rank runs.")
_add("-m", dest="module", nargs=argparse.REMAINDER, help="A module to run in place of a script.")
_add(
    "-n",
    "--ranks",
    type=int,
    default=1,
    metavar="N",
    help="How many ranks to start on this host. [default: 1]",
)
_add("--devices", metavar="0,1,cpu,...", help="Each rank's device. [default: the GPUs in turn]")
_add(
    "--master-port", type=int, metavar="PORT", help="The ranks' MASTER_PORT. [default: a free one]"
)

_add = parser.add_argument_group("failures").add_argument
_add(
    "--restarts",
    type=int,
    default=DEFAULT_RESTARTS,
    metavar="N",
    help="How often each rank may be replaced, or all may start again. [default: %(default)s]",
)
_add(
    "--restart-all",
    action="store_true",
    help="After a failure that the job cannot heal in place, stop all ranks and start them again, "
    "as torchrun does.",
)
_add("--min-ranks", type=int, metavar="N", help="Wait whenever the job has fewer ranks than this.")
_add(
    "--shutdown",
    type=float,
    metavar="SECONDS",
    help="How long ranks get to stop after a signal. [default: 60 to drain, or else 5]",
)

_add = parser.add_argument_group("several hosts").add_argument
_add(
    "--listen",
    metavar="HOST:PORT",
    help=f"Let other nodes join here. The port is {DEFAULT_PORT} if left out.",
)
_add(
    "--join",
    action="append",
    default=[],
    metavar="HOST:PORT,...",
    help="Join the job of any of these nodes, or meet at etcd://HOST:PORT/JOB.",
)
_add(
    "--start-ranks",
    type=int,
    metavar="N",
    help="Start once the job has this many ranks. [default: --min-ranks, or -n]",
)
_add("--advertise", metavar="HOST", help="Where other nodes reach this host.")
_add("--ports", metavar="LOW-HIGH", help="The ports that this node may pick to listen on.")
_add("--tls", action="store_true", help="Encrypt payloads between nodes.")
_add(
    "--join-timeout",
    type=float,
    default=DEFAULT_JOIN_TIMEOUT_S,
    metavar="SECONDS",
    help="How long to wait for other nodes to start. [default: %(default)g]",
)
_add(
    "--node-timeout",
    type=float,
    metavar="SECONDS",
    help="When to go on without a silent node. [default: the ranks' failure_timeout]",
)

_add = parser.add_argument_group("output").add_argument
_add("--trace", metavar="FILE", help="Write a trace of the whole job, for Perfetto.")
_add(
    "--metrics", metavar="[HOST:]PORT", help="Serve metrics for Prometheus, on loopback by default."
)
_add(
    "--log-format",
    default="text",
    metavar="text|json",
    help="With json, each line is one object. [default: text]",
)
_add("--log-dir", metavar="FOLDER", help="Also write a log file for each rank, and the node's.")

# How options of mpiexec and torchrun begin, and what takes their place.
_OTHERS_OPTIONS = {
    ("-np", "--nproc"): "the number of ranks on this host is -n",
    ("--nnodes", "--node-rank", "--rdzv", "--master-addr"): "hosts meet by --listen and --join",
    ("--max-restarts",): "to start all ranks again, write --restart-all --restarts N",
}


def run(words: Sequence[str]) -> int:
    """Returns the node's exit code."""
    if list(words[:1]) == ["-np"]:  # It would pass for -n with the value p.
        raise _no_option("-np")
    given, unknown = parser.parse_known_args(words)
    if unknown:
        raise _no_option(unknown[0])
    return run_node(_as_options(given))


def _no_option(word: str) -> InvalidArgument:
    name = word.replace("_", "-")
    remedies = (remedy for starts, remedy in _OTHERS_OPTIONS.items() if name.startswith(starts))
    remedy = next(remedies, "see `actorcomm run --help`")
    return InvalidArgument(f"there is no option {word}; {remedy}")


def _as_options(given: argparse.Namespace) -> NodeOptions:
    command = _find_command(given.module, given.script)
    peers = [entry.strip() for entries in given.join for entry in entries.split(",")]
    if (etcd := parse_url("--join", given.join)) and len(given.join) > 1:
        raise InvalidArgument("--join takes either etcd or the addresses of nodes, not both")
    if given.master_port is not None and not 1 <= given.master_port <= 65535:
        raise InvalidArgument(f"--master-port must be from 1 to 65535; got {given.master_port}")
    listen, advertise, ports, metrics = given.listen, given.advertise, given.ports, given.metrics
    devices = [] if given.devices is None else given.devices.split(",")
    return NodeOptions(
        [sys.executable, *command],
        given.ranks,
        given.restarts,
        listen=None if listen is None else parse_address("--listen", listen, to_listen=True),
        join=[parse_address("--join", peer) for peer in peers if not etcd],
        etcd=etcd,
        min_ranks=given.min_ranks,
        start_ranks=given.start_ranks,
        shutdown=given.shutdown,
        advertise=None if advertise is None else parse_host("--advertise", advertise),
        ports=None if ports is None else parse_ports("--ports", ports),
        join_timeout=given.join_timeout,
        trace=given.trace,
        metrics=None if metrics is None else parse_local_port("--metrics", metrics),
        log_format=given.log_format,
        log_dir=given.log_dir,
        terms=NodeTerms(given.tls, given.node_timeout, restart_all=given.restart_all),
        env={} if given.master_port is None else {"MASTER_PORT": str(given.master_port)},
        devices=[parse_device("each of --devices", each) for each in devices],
    )


def _find_command(module: list[str] | None, rest: list[str]) -> list[str]:
    if module is not None:
        _check_module(module)
        return ["-m", *module, *rest]  # A `--` among its arguments begins the rest.
    command = rest[1:] if rest[:1] == ["--"] else rest
    if not command:
        raise InvalidArgument("name a script to run, or -m MODULE; see `actorcomm run --help`")
    if command[0] == "-m":
        return _find_command(command[1:], [])
    _check_script(command[0])
    return command


def _check_module(words: list[str]) -> None:
    if not words:
        raise InvalidArgument("-m needs the name of a module")
    # Only the top package is looked for, since looking deeper would run its code in the node.
    package = words[0].partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise InvalidArgument(f"there is no module {words[0]!r}, installed or in this folder")


def _check_script(name: str) -> None:
    if name.startswith("-"):
        raise _no_option(name)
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
