"""Accuracy against wall time on slow links, for each codec: `python -m benchmarks.fashion`.

It needs root.
"""

import json
import math
import os
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.placement import Placement, Site
from actorcomm.compression.parse import as_codec
from actorcomm.errors import ActorcommError
from tests import namespaces

HOSTS, GOAL, DENSE = 4, 0.85, "dense"
CODECS = (
    *("fp16", "bf16", "quantize:bits=8", "quantize:bits=4", "onebit", "topk:fraction=0.01"),
    *("randomk:fraction=0.1", "threshold:value=0.01", "powersgd:rank=2", "adaptive:ratio=10"),
)
HEADINGS = (
    f"| Codec | kB a step | Seconds | Accuracy | Against dense | To {GOAL:.0%} | Sooner by |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Curve(NamedTuple):
    codec: str
    seconds: list[float]
    accuracies: list[float]
    bytes_per_step: float  # that left a host, by the kernel's count

    @property
    def goal_s(self):
        reached = zip(self.seconds, self.accuracies, strict=True)
        return next((seconds for seconds, accuracy in reached if accuracy >= GOAL), math.inf)


def measure(crew, hosts, codec, steps, seed):
    before = sum(host.traffic().sent for host in hosts)
    answers = crew.ask_all(codec=None if codec == DENSE else codec, steps=steps, seed=seed)
    sent = (sum(host.traffic().sent for host in hosts) - before) / len(hosts)
    if len({answer["points"][-1][2] for answer in answers}) > 1:
        raise ActorcommError(f"with {codec}, the ranks ended with different models")
    points = {point[0]: point[1:] for answer in answers for point in answer["points"]}
    seconds, accuracies = zip(*(points[done] for done in sorted(points)), strict=True)
    return Curve(codec, list(seconds), list(accuracies), sent / steps)


def row(curve, dense):
    has_goal = math.isfinite(curve.goal_s)
    sooner = has_goal and math.isfinite(dense.goal_s) and f"{dense.goal_s / curve.goal_s:.1f}"
    cells = [
        f"{curve.bytes_per_step / 1e3:,.0f}",
        f"{curve.seconds[-1]:.1f}",
        f"{100 * curve.accuracies[-1]:.2f}",
        f"{100 * (curve.accuracies[-1] - dense.accuracies[-1]):+.2f}",
        f"{curve.goal_s:.1f}" if has_goal else "never",
        sooner or "",
    ]
    return f"| {curve.codec} | {' | '.join(cells)} |"


def panel_of(curves):
    series = {
        curve.codec: {
            s: 100 * each for s, each in zip(curve.seconds, curve.accuracies, strict=True)
        }
        for curve in curves
    }
    return plots.Lines(
        "", "seconds", "test accuracy, %", series, log_x=True, y_range=(70, 90), target=100 * GOAL
    )


@app.command()
def fashion(
    codec: Annotated[list[str] | None, typer.Option(help="Any number; all by default.")] = None,
    steps: Annotated[int, typer.Option(min=1, max=100_000, help="An epoch has 234.")] = 702,
    rate: Annotated[float, typer.Option(min=1, help="Of each link, in Mbit/s.")] = 100,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    data: Annotated[Path, typer.Option()] = Path("/usr/share/datasets/fashion-mnist"),
    as_json: options.Json = False,
    plot: options.Plot = Path("build/fashion.png"),
) -> None:
    """Train on Fashion-MNIST on four hosts, without a codec and then with each."""
    names = [DENSE, *(str(as_codec(each)) for each in codec or CODECS)]
    if not any(data.glob("train-images-*.gz")):
        raise ActorcommError(f"{data} lacks the data; `apt-get install dataset-fashion-mnist`")
    if reason := namespaces.why_unavailable():
        raise ActorcommError(reason)
    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // HOSTS))
    if not as_json:
        print(HEADINGS)
    with namespaces.network(HOSTS) as hosts:
        for host in hosts:
            host.shape(rate * 1e6)
        placement = Placement([Site(1, host.address, host.prefix) for host in hosts])
        script = ["-m", "benchmarks.fashion_rank", str(data)]
        patience_s = 300 + steps * 100 / rate
        with placement.commands(script) as commands, Crew("the job", commands) as crew:
            for _ in hosts:
                crew.accept(patience_s)
            curves = []
            for name in names:
                curves.append(measure(crew, hosts, name, steps, seed))
                if not as_json:
                    print(row(curves[-1], curves[0]), flush=True)
    if as_json:
        print(json.dumps([curve._asdict() for curve in curves], indent=1))
    title = f"Fashion-MNIST on {HOSTS} hosts with links of {rate:g} Mbit/s"
    plots.draw(plot, title, [panel_of(curves)])
    if not as_json:
        print(f"\nThe plot is in {plot}.")


if __name__ == "__main__":
    try:
        app()
    except ActorcommError as error:
        print(f"benchmarks.fashion: {error}", file=sys.stderr)
        sys.exit(2)
