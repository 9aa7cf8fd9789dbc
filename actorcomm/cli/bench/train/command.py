"""The options of `actorcomm bench train`, and the order of its parts."""

import json
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.train import memory, report
from actorcomm.cli.bench.train.bubble import run_bubble
from actorcomm.cli.bench.train.contest import run_contest
from actorcomm.cli.bench.train.disturbances import run_with_a_slow_rank, run_with_kills
from actorcomm.cli.bench.train.footprint import run_footprint
from actorcomm.cli.bench.train.panels import panel_of
from actorcomm.errors import InvalidArgument, install_command, require_choice

DEFAULT_PARTS = ("mlp", "gpt", "kills", "balance")
PARTS = (*DEFAULT_PARTS, "ddp-mlp", "ddp-gpt", "zero1", "zero3", "memory", "bubble")
WITHOUT_TORCH = ("kills", "balance")
OPTIMIZERS = ("sgd", "adam", "adamw")

Parts = Annotated[
    str | None,
    typer.Option(help=f"Of {', '.join(PARTS)}, separated by commas.  [default: the first four]"),
]
Optimizer = Annotated[
    str | None,
    typer.Option(
        help="sgd, adam or adamw, for both sides.  [default: sgd for mlp, adamw for gpt, else adam]"
    ),
]
Period = Annotated[
    float,
    typer.Option(
        min=0.5, max=3600, help="Seconds between kills, and of each job with a slow rank."
    ),
]
Sleep = Annotated[
    float,
    typer.Option(
        min=0.001, max=10, help="Seconds of simulated compute in an even step, or a stage's chunk."
    ),
]


def train(
    parts: Parts = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of each side of a contest.")] = 15,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps in a turn.")] = 10,
    optimizer: Optimizer = None,
    threads: Annotated[int, typer.Option(min=1, help="torch's, in each rank of both sides.")] = 1,
    kills: Annotated[int, typer.Option(min=1, help="How many SIGKILLs there are.")] = 6,
    period: Period = 10.0,
    sleep: Sleep = 0.1,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """The trainer and our backend beside torch, the cost of kills and a slow rank, and sharding."""
    if optimizer is not None:
        require_choice("--optimizer", optimizer, OPTIMIZERS)
    figures = {}
    for part in _choose_parts(parts):
        if part == "kills":
            figures[part], show = run_with_kills(sleep, kills, period), report.print_kills
        elif part == "balance":
            figures[part], show = run_with_a_slow_rank(sleep, period), report.print_balance
        elif part == "memory":
            figures[part], show = run_footprint(), report.print_footprint
        elif part == "bubble":
            figures[part], show = run_bubble(sleep, steps), report.print_bubble
        else:
            figures[part] = run_contest(part, optimizer, threads, rounds, steps)
            show = report.print_contest
        if not as_json:
            show(figures[part])
    if as_json:
        print(json.dumps(figures, indent=1))
    plots.draw(plot, "Training", [panel_of(*each) for each in figures.items()])


def _choose_parts(named: str | None) -> list[str]:
    parts = DEFAULT_PARTS if named is None else [word.strip() for word in named.lower().split(",")]
    for part in parts:
        require_choice("each part", part, PARTS)
    if "memory" in parts and not memory.IS_MEASURABLE:
        raise InvalidArgument("the part memory needs Linux's accounts; leave it out of --parts")
    with_torch = [part for part in parts if part not in WITHOUT_TORCH]
    if with_torch and find_spec("torch") is None:
        missing = f"PyTorch is needed for {', '.join(with_torch)}. Run {install_command('torch')}."
        if named is not None:
            raise InvalidArgument(missing)
        print(missing, file=sys.stderr)
        parts = [part for part in parts if part in WITHOUT_TORCH]
    return list(dict.fromkeys(parts))
