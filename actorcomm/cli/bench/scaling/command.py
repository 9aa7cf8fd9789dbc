"""The options of `actorcomm bench scaling`."""

import json
import os
import sys
from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated

import typer

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.scaling import report
from actorcomm.cli.bench.scaling.measure import SLEEP, WORKLOADS, Row, measure
from actorcomm.cli.bench.work import MAX_RANKS
from actorcomm.errors import InvalidArgument, install_command, require_choice

DEFAULT_RANKS = (1, 2, 4, 8)

Ranks = Annotated[
    str | None,
    typer.Option(
        "--ranks",
        "-n",
        help="The size of each job, separated by commas. A job of 1 always runs.  "
        "[default: 1, 2, and 4 and 8 if there are cores for them]",
    ),
]
Workloads = Annotated[
    str | None,
    typer.Option(help=f"Of {', '.join(WORKLOADS)}, separated by commas.  [default: all]"),
]


def scaling(
    ranks: Ranks = None,
    workloads: Workloads = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of each job.")] = 5,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps in a turn.")] = 10,
    sleep: Annotated[
        float, typer.Option(min=0.001, max=10, help="Seconds of simulated compute in a step.")
    ] = 0.1,
    transport: options.Transport = "auto",
    nodes: options.Nodes = 1,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Throughput, efficiency and communication by number of ranks, each with the same work."""
    cores = len(os.sched_getaffinity(0))
    counts = choose_counts(ranks, max(cores, nodes))
    largest = Placement.on_loopback(counts[-1], nodes, transport)
    placements = [Placement.on_loopback(n, min(n, nodes), transport) for n in counts[:-1]]
    rows: list[Row] = []
    for workload in _choose_workloads(workloads):
        rows += (table := measure(workload, [*placements, largest], sleep, rounds, steps))
        if not as_json:
            report.print_table(table, sleep, rounds)
    caveat = report.caveat_for(rows, cores)
    if as_json:
        figures = {"cores": cores, "sleep_s": sleep, "rows": [*map(asdict, rows)], "caveat": caveat}
        print(json.dumps(figures, indent=1))
    elif caveat:
        print(caveat)
    plots.draw(plot, f"Weak scaling, up to {largest}\n{caveat or ''}", report.panels_of(rows))


def choose_counts(named: str | None, room: int) -> list[int]:
    if named is None:
        return [count for count in DEFAULT_RANKS if count <= max(2, room)]
    words = {word.strip() for word in named.split(",")}
    if not words <= set(map(str, range(1, MAX_RANKS + 1))):
        raise InvalidArgument(
            f"--ranks takes numbers from 1 to {MAX_RANKS}, written like 1,2,4; got {named!r}"
        )
    return sorted({1, *map(int, words)})


def _choose_workloads(named: str | None) -> list[str]:
    names = WORKLOADS if named is None else [word.strip() for word in named.lower().split(",")]
    for name in names:
        require_choice("each workload", name, WORKLOADS)
    if (with_torch := [name for name in names if name != SLEEP]) and find_spec("torch") is None:
        missing = f"PyTorch is needed for {', '.join(with_torch)}. Run {install_command('torch')}."
        if named is not None:
            raise InvalidArgument(missing)
        print(missing, file=sys.stderr)
        return [SLEEP]
    return list(dict.fromkeys(names))
