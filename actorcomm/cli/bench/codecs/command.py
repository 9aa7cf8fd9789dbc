"""The command, and what it prints."""

import json
import statistics
import sys
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.codecs.cases import CASES
from actorcomm.cli.bench.codecs.panels import panels_of
from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.sizes import format_size, parse_size
from actorcomm.errors import ActorcommError, InvalidArgument

RANKS, CALLS_PER_TURN = 2, 5
SMALLEST_BYTES = 4096
SURVEYED = (
    *("fp16", "bf16", "quantize:bits=8", "quantize:bits=4", "quantize:bits=4,stochastic=true"),
    *(
        "onebit",
        "topk:fraction=0.01",
        "randomk:fraction=0.01",
        "threshold:value=2.5,feedback=false",
    ),
    "powersgd:rank=2",
)


def codecs(
    size: Annotated[str, typer.Option(help="Of a square float32 matrix.")] = "25MiB",
    rounds: options.Rounds = 7,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """The codecs' speed beside torch's, and what each one saves and loses."""
    if (nbytes := parse_size(size)) < SMALLEST_BYTES:
        raise InvalidArgument(f"--size must be at least {format_size(SMALLEST_BYTES)}")
    if not (has_torch := find_spec("torch") is not None):
        print("torch is not installed; `pip install torch` adds its cases", file=sys.stderr)
    script = ["-m", "actorcomm.cli.bench.codecs.rank", str(nbytes), str(has_torch)]
    placement = Placement.on_loopback(RANKS, 1, "tcp")
    with placement.commands(script) as commands, Crew("actorcomm", commands) as crew:
        for _ in range(RANKS):
            crew.accept()
        names = [name for name, case in CASES.items() if has_torch or not case.needs_torch]
        contests = [_contest(crew, name, rounds) for name in names]
        surveys = [
            {"codec": codec, **crew.ask_all(codec=codec, times=CALLS_PER_TURN)[0]}
            for codec in SURVEYED
        ]
    title = f"{format_size(nbytes)}, {placement}"
    if as_json:
        print(json.dumps({"bytes": nbytes, "contests": contests, "codecs": surveys}, indent=1))
    else:
        _print(title, contests, surveys)
    plots.draw(plot, f"Codecs: {title}", panels_of(contests, surveys))


def _contest(crew: Crew, name: str, rounds: int) -> dict[str, Any]:
    case, turns = CASES[name], dict[bool, list[float]]({True: [], False: []})
    for number in range(rounds):
        for is_ours in (True, False) if number % 2 else (False, True):
            answers = crew.ask_all(name=name, is_ours=is_ours, times=CALLS_PER_TURN)
            if not all(answer["correct"] for answer in answers):
                raise ActorcommError(f"{'actorcomm' if is_ours else case.rival} got {name} wrong")
            turns[is_ours].append(max(answer["seconds"] for answer in answers))
    ours, theirs = statistics.median(turns[True]), statistics.median(turns[False])
    rival = {"rival": case.rival, "rival_seconds": theirs}
    return {"case": name, "seconds": ours, **rival, "speed": theirs / ours, "target": case.target}


def _print(title: str, contests: list[dict[str, Any]], surveys: list[dict[str, Any]]) -> None:
    def table(*names: str) -> Table:
        figures = (Column(name, justify="right") for name in names)
        return Table("", *figures, box=box.SIMPLE_HEAD)

    first = table("ms", "rival", "ms", "our speed", "target")
    for row in contests:
        times = f"{row['seconds'] * 1e3:.2f}", row["rival"], f"{row['rival_seconds'] * 1e3:.2f}"
        first.add_row(row["case"], *times, f"{row['speed']:.2f}x", f"{row['target']:.2f}x")
    second = table("ratio", "error on noise", "encode ms", "decode ms")
    for row in surveys:
        spent = (f"{row[way] * 1e3:.1f}" for way in ("encode_seconds", "decode_seconds"))
        second.add_row(row["codec"], f"{row['ratio']:.2f}", f"{row['error']:.2g}", *spent)
    Console(markup=False, highlight=False, width=200).print(title, first, second)
