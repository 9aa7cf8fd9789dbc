"""The options of `actorcomm bench train`, and the order of its parts."""

import json
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from actorcomm.cli.bench import options
from actorcomm.cli.bench.train import report
from actorcomm.cli.bench.train.contest import MODELS, run_contest
from actorcomm.cli.bench.train.disturbances import run_with_a_slow_rank, run_with_kills
from actorcomm.errors import InvalidArgument, install_command, require_choice

PARTS = (*MODELS, "kills", "balance")
OPTIMIZERS = ("sgd", "adamw")

Parts = Annotated[
    str | None, typer.Option(help=f"Of {', '.join(PARTS)}, separated by commas.  [default: all]")
]
Optimizer = Annotated[
    str | None,
    typer.Option(help="sgd or adamw, for both sides.  [default: sgd for mlp, adamw for gpt]"),
]
Period = Annotated[
    float,
    typer.Option(
        min=0.5, max=3600, help="Seconds between kills, and of each job with a slow rank."
    ),
]
Sleep = Annotated[
    float, typer.Option(min=0.001, max=10, help="Seconds of simulated compute in an even step.")
]


def train(
    parts: Parts = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of each side, beside DDP.")] = 15,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps in a turn.")] = 10,
    optimizer: Optimizer = None,
    threads: Annotated[int, typer.Option(min=1, help="torch's, in each rank of both sides.")] = 1,
    kills: Annotated[int, typer.Option(min=1, help="How many SIGKILLs there are.")] = 6,
    period: Period = 10.0,
    sleep: Sleep = 0.1,
    as_json: options.Json = False,
) -> None:
    """The trainer's speed and memory beside DDP's, and what kills and a slow rank cost it."""
    if optimizer is not None:
        require_choice("--optimizer", optimizer, OPTIMIZERS)
    figures = {}
    for part in _choose_parts(parts):
        if part == "kills":
            figures[part], show = run_with_kills(sleep, kills, period), report.print_kills
        elif part == "balance":
            figures[part], show = run_with_a_slow_rank(sleep, period), report.print_balance
        else:
            figures[part] = run_contest(part, optimizer, threads, rounds, steps)
            show = report.print_contest
        if not as_json:
            show(figures[part])
    if as_json:
        print(json.dumps(figures, indent=1))


def _choose_parts(named: str | None) -> list[str]:
    parts = PARTS if named is None else [word.strip() for word in named.lower().split(",")]
    for part in parts:
        require_choice("each part", part, PARTS)
    if find_spec("torch") is None and MODELS.keys() & parts:
        missing = f"{' and '.join(MODELS)} need PyTorch. Run {install_command('torch')}."
        if named is not None:
            raise InvalidArgument(missing)
        print(missing, file=sys.stderr)
        parts = [part for part in parts if part not in MODELS]
    return list(dict.fromkeys(parts))
