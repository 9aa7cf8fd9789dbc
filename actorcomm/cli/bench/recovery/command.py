"""The options and the report of `actorcomm bench recovery`."""

import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.recovery.lineup import FEWEST_HOSTS, OURS, Stage, choose_peers
from actorcomm.cli.bench.recovery.panels import panel_of
from actorcomm.cli.bench.recovery.trial import FAULTS, stall_of
from actorcomm.cli.bench.recovery.work import Brief
from actorcomm.cli.bench.sizes import format_size, parse_size
from actorcomm.cli.bench.work import MAX_RANKS
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.protocol.messages import DEFAULT_FAILURE_TIMEOUT_S

KILLED_RANK_TARGET_S, NEXT_COMMIT_TARGET_S, TARGET_PAST_TIMEOUT_S = 0.1, 0.02, 0.5
SIZE, ROUNDS = "1MiB", 3
COLUMN = 26

Faults = Annotated[
    str | None,
    typer.Option(help=f"Of {', '.join(FAULTS)}, separated by commas.  [default: all that apply]"),
]
Size = Annotated[str, typer.Option(help="Of the array that is reduced, and of the state.")]
Timeout = Annotated[
    float, typer.Option(min=1, max=600, help="Our failure_timeout, and the peers' timeouts.")
]
Rounds = Annotated[int, typer.Option(min=1, help="Jobs of ours for each fault.")]
PeerRounds = Annotated[int, typer.Option(min=1, help="Jobs of each peer's, which take longer.")]
Peers = Annotated[
    str | None,
    typer.Option(help="torchft, torchrun, both with a comma, or none.  [default: those installed]"),
]


def recovery(
    nodes: options.Nodes = FEWEST_HOSTS,
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", min=2, max=MAX_RANKS, help="In all.  [default: one a node]"),
    ] = None,
    faults: Faults = None,
    size: Size = SIZE,
    timeout: Timeout = DEFAULT_FAILURE_TIMEOUT_S,
    rounds: Rounds = ROUNDS,
    peer_rounds: PeerRounds = 1,
    peers: Peers = None,
    transport: options.Transport = "auto",
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time how long a killed or frozen rank, or a lost host, stalls the survivors."""
    stage = Stage(Placement.on_loopback(ranks or max(2, nodes), nodes, transport))
    compare(stage, faults, size, timeout, rounds, peer_rounds, peers, as_json, plot)


def compare(
    stage: Stage,
    faults: str | None,
    size: str,
    timeout: float,
    rounds: int,
    peer_rounds: int,
    peers: str | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    placement, nbytes = stage.placement, parse_size(size)
    names = _choose_faults(_words(faults), len(placement.sites))
    lineup = {OURS: rounds} | dict.fromkeys(choose_peers(_words(peers), stage), peer_rounds)
    brief = Brief("", nbytes, placement.ranks, timeout, os.getpid(), placement.transport)
    if not as_json:
        vanishing = "is unplugged" if stage.unplug else "is frozen with its ranks"
        print(f"The longest gap between all-reduces of {format_size(nbytes)}: {placement}")
        print(f"The timeout is {timeout:g} s, and a vanished host {vanishing}.")
        _print_row(["median (range), in ms", *lineup, "our target"])
    rows = []
    for name in names:
        trials = {
            library: [stall_of(library, FAULTS[name], stage, brief) for _ in range(count)]
            for library, count in lineup.items()
        }
        stalls = {
            library: [trial and trial.longest_s for trial in each]
            for library, each in trials.items()
        }
        firsts = [trial.first_s for trial in trials[OURS] if trial is not None]
        target = _target_s(name, timeout)
        rows.append({"fault": name, "target_s": target, "stalls_s": stalls, "first_s": firsts})
        if not as_json:
            _print_row([name, *map(_summary, stalls.values()), _ms(target) if target else ""])
            if name == "killed-rank":
                blanks = [""] * (len(lineup) - 1)
                _print_row(
                    ["  kill to next commit", _summary(firsts), *blanks, _ms(NEXT_COMMIT_TARGET_S)]
                )
    if as_json:
        print(json.dumps(rows, indent=1))
    title = f"{placement}; {format_size(nbytes)}, and a timeout of {timeout:g} s"
    plots.draw(plot, title, [panel_of(rows)])


def _words(text: str | None) -> list[str] | None:
    return None if text is None else [word.strip() for word in text.lower().split(",")]


def _choose_faults(named: Sequence[str] | None, hosts: int) -> Sequence[str]:
    possible = [name for name in FAULTS if hosts >= FEWEST_HOSTS or not FAULTS[name].hits_host]
    for name in named or ():
        require_choice("each fault", name, list(FAULTS))
        if name not in possible:
            raise InvalidArgument(f"{name} needs {FEWEST_HOSTS} nodes for a quorum; raise --nodes")
    return named or possible


def _target_s(name: str, timeout: float) -> float | None:
    if FAULTS[name].is_silent:
        return timeout + TARGET_PAST_TIMEOUT_S
    return None if FAULTS[name].hits_host else KILLED_RANK_TARGET_S


def _summary(stalls: Sequence[float | None]) -> str:
    known = [stall for stall in stalls if stall is not None]
    if len(known) < len(stalls):
        return f"stuck in {len(stalls) - len(known)} of {len(stalls)}"
    spread = f" ({_ms(min(known))} to {_ms(max(known))})"
    return _ms(statistics.median(known)) + spread * (len(known) > 1)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}"


def _print_row(cells: Sequence[str]) -> None:
    """Each as soon as it is known, since the whole takes minutes."""
    print("".join(cell.ljust(COLUMN) for cell in cells).rstrip(), flush=True)
