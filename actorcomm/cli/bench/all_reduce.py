"""`actorcomm bench all-reduce`: our time beside that of each installed peer."""

import contextlib
import json
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from actorcomm.cli.bench.crew import Crew, our_launcher
from actorcomm.cli.bench.sizes import format_size, parse_size
from actorcomm.errors import ActorcommError, InvalidArgument, require_choice

TURN_S = 0.1  # Libraries take short turns, so that a machine's changing speed hits all alike.
FEWEST_CALLS = 3
SUMMARY_FROM_BYTES = 64 << 10
_RANK = ["-m", "actorcomm.cli.bench.all_reduce_rank"]
_REMEDIES = {"mpi": "pip install mpich mpi4py", "gloo": "pip install torch"}


@dataclass(frozen=True)
class Row:
    nbytes: int
    in_place: bool
    library: str
    seconds: float
    algorithm_gb_s: float
    bus_gb_s: float
    our_speedup: float


def all_reduce(
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=1)] = 2,
    sizes: Annotated[str, typer.Option(help="Separated by commas.")] = "8,64KiB,1MiB,25MiB,128MiB",
    rounds: Annotated[int, typer.Option(min=1, help="Turns per library and size.")] = 9,
    peers: Annotated[
        str | None, typer.Option(help="mpi, gloo, both with a comma, or none. [default: installed]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """Time a float32 sum, in place and out of place, with every result checked."""
    nbytes = [parse_size(size) for size in sizes.split(",")]
    commands = {"actorcomm": our_launcher(ranks), **_peer_commands(peers, ranks)}
    with contextlib.ExitStack() as stack:
        crews = [
            stack.enter_context(Crew(name, [*command, *_RANK, name, str(ranks)]))
            for name, command in commands.items()
        ]
        for crew in crews:
            for _ in range(ranks):
                crew.name = crew.hear(crew.accept())["name"]
        rows = [
            row
            for size in nbytes
            for in_place in (True, False)
            for row in _compare(crews, size, in_place, rounds)
        ]
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=1))
    else:
        _print(rows, ranks, rounds)


def _peer_commands(peers: str | None, ranks: int) -> dict[str, list[str]]:
    beside_python = os.path.dirname(sys.executable)
    mpiexec = shutil.which("mpiexec", path=beside_python) or shutil.which("mpiexec")
    installed = {}
    if mpiexec and find_spec("mpi4py"):
        installed["mpi"] = [mpiexec, "-n", str(ranks), sys.executable]
    if find_spec("torch"):
        installed["gloo"] = our_launcher(ranks)
    wanted = list(_REMEDIES) if peers is None else peers.lower().replace(",", " ").split()
    for peer in wanted:
        require_choice("each peer", peer, [*_REMEDIES, "none"])
        if peer in _REMEDIES and peer not in installed:
            missing = f"{peer} is not installed; `{_REMEDIES[peer]}` adds it"
            if peers is not None:
                raise InvalidArgument(missing)
            print(missing, file=sys.stderr)
    return {peer: command for peer, command in installed.items() if peer in wanted}


def _turn(crew: Crew, nbytes: int, in_place: bool, times: int) -> float:
    answers = crew.ask_all(nbytes=nbytes, in_place=in_place, times=times)
    if not all(answer["correct"] for answer in answers):
        raise ActorcommError(f"{crew.name} gave a wrong sum at {format_size(nbytes)}")
    return max(float(answer["seconds"]) for answer in answers)


def _calls_per_turn(crew: Crew, nbytes: int, in_place: bool) -> int:
    """Found by trying, which also warms the library up."""
    times = 1
    for _ in range(3):
        seconds = _turn(crew, nbytes, in_place, times)
        times = max(FEWEST_CALLS, min(100 * times, int(TURN_S / seconds)))
    return times


def _compare(crews: Sequence[Crew], nbytes: int, in_place: bool, rounds: int) -> list[Row]:
    times = [_calls_per_turn(crew, nbytes, in_place) for crew in crews]
    turns: list[list[float]] = [[] for _ in crews]
    for number in range(rounds):
        for offset in range(len(crews)):
            place = (number + offset) % len(crews)
            turns[place].append(_turn(crews[place], nbytes, in_place, times[place]))
    ranks, medians = len(crews[0].lines), [statistics.median(seconds) for seconds in turns]
    rows = []
    for crew, seconds in zip(crews, medians, strict=True):
        rate = nbytes / seconds / 1e9
        bus_rate = rate * 2 * (ranks - 1) / ranks
        rows.append(Row(nbytes, in_place, crew.name, seconds, rate, bus_rate, seconds / medians[0]))
    return rows


def _print(rows: Sequence[Row], ranks: int, rounds: int) -> None:
    console = Console(markup=False, highlight=False)
    for in_place, mode in ((True, "in place"), (False, "out of place")):
        title = f"float32 sum, {ranks} ranks, {mode}; median of {rounds} turns"
        table = Table(title=title, box=box.SIMPLE_HEAD)
        for heading in (
            "size",
            "library",
            "time (µs)",
            "algbw (GB/s)",
            "busbw (GB/s)",
            "our speed",
        ):
            table.add_column(heading, justify="left" if heading == "library" else "right")
        speedups: dict[str, list[float]] = {}
        for row in (row for row in rows if row.in_place == in_place):
            is_ours = row.library == "actorcomm"
            table.add_row(
                format_size(row.nbytes) if is_ours else "",
                row.library,
                f"{row.seconds * 1e6:,.1f}",
                f"{row.algorithm_gb_s:.3f}",
                f"{row.bus_gb_s:.3f}",
                "" if is_ours else f"{row.our_speedup:.2f}x",
            )
            if not is_ours and row.nbytes >= SUMMARY_FROM_BYTES:
                speedups.setdefault(row.library, []).append(row.our_speedup)
        console.print(table)
        for library, ratios in speedups.items():
            mean = statistics.geometric_mean(ratios)
            console.print(f"  {mean:.2f}x {library}'s speed: geometric mean from 64 KiB up")
        console.print()
