"""The command, and what it prints."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from actorcomm.cli.bench import plots
from actorcomm.cli.bench.actors.measure import (
    BARE,
    CASES,
    OURS,
    Rate,
    ask,
    choose_peers,
    compare,
    start,
)
from actorcomm.cli.bench.actors.panels import panels_of
from actorcomm.cli.bench.options import Json, Plot

CROWD_TARGET = "100,000 within 500 MB"
BY_CPU_TIME = "The local cases are timed by CPU time."


def actors(
    rounds: Annotated[int, typer.Option(min=1, help="Turns per library and case.")] = 15,
    peers: Annotated[
        str | None,
        typer.Option(
            help="pykka, xoscar, both with a comma, or none. If left out: those installed."
        ),
    ] = None,
    crowd: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="How many actors to hold at once.")
    ] = 100_000,
    flood: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds for which a fast sender is watched.")
    ] = 10.0,
    cpu_time: Annotated[
        bool, typer.Option("--cpu-time", help="Time the local cases by it, on a busy machine.")
    ] = False,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Calls and casts per second beside other actors, and memory under load."""
    with start([OURS, BARE, *choose_peers(peers)]) as crews:
        rates = [rate for case in CASES for rate in compare(crews, case, rounds, cpu_time)]
    # In new processes, since memory that earlier work has freed would hide any growth.
    with start([OURS] * 3) as (crowded, near, far):
        floods = {
            "local": ask(near, task="flood", seconds=flood, is_remote=False),
            "remote": ask(far, task="flood", seconds=flood, is_remote=True),
        }
        many = ask(crowded, task="crowd", actors=crowd) | {"actors": crowd}
    if as_json:
        timed = {"local_clock": "cpu" if cpu_time else "wall", "rates": list(map(asdict, rates))}
        print(json.dumps({**timed, "crowd": many, "floods": floods}, indent=1))
    else:
        _print_rates(rates)
        if cpu_time:
            print(BY_CPU_TIME)
        _print_memory(many, floods, flood)
    title = f"Actors; median of {rounds} turns\n{BY_CPU_TIME if cpu_time else ''}"
    plots.draw(plot, title, panels_of(rates, floods))


def _print_memory(many: dict[str, Any], floods: dict[str, Any], flood: float) -> None:
    print(
        f"{many['actors']:,} actors: {many['bytes'] / 1e6:,.0f} MB in all, and "
        f"{many['bytes_per_actor']:,.0f} bytes each (target: {CROWD_TARGET})"
    )
    print(f"a sender ten times faster than its receiver, in MB over {flood:g} s (target: flat)")
    for place, figures in floods.items():
        samples = " ".join(f"{nbytes / 1e6:,.0f}" for nbytes in figures["bytes"])
        print(f"  {place}, with {figures['sent_bytes'] / 1e6:,.0f} MB sent: {samples}")


def _print_rates(rates: Sequence[Rate]) -> None:
    figures = (Column(name, justify="right") for name in ("per second", "our speed", "target"))
    table = Table("", "library", *figures, box=box.SIMPLE_HEAD)
    for rate in rates:
        table.add_row(
            rate.case if rate.library == OURS else "",
            rate.library,
            f"{rate.per_second:,.0f}",
            *(f"{ratio:.2f}x" if ratio else "" for ratio in (rate.our_speedup, rate.target)),
        )
    Console(markup=False, highlight=False, width=200).print(table)
