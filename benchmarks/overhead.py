"""What the statistics cost an all-reduce and a training step: `python -m benchmarks.overhead`.

Nothing turns them off, so the ranks bypass them for every other turn.
"""

import json
import math
import statistics
import sys
from typing import Annotated

import typer

from actorcomm.cli.bench import options, plots
from actorcomm.cli.bench.crew import TIMEOUT_S, Crew
from actorcomm.cli.bench.placement import Placement
from actorcomm.errors import ActorcommError, require_choice
from benchmarks.overhead_rank import ALL_REDUCE

RANKS = 2
TIMES = {ALL_REDUCE: 300, "mlp": 2, "gpt": 1}  # calls or steps in a turn
PAIRS = {ALL_REDUCE: 2000, "mlp": 200, "gpt": 100}
TARGET_S, TARGET_SHARE = 1e-6, 0.01

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def take_turn(crew, mode, times):
    answers = crew.ask_all(mode=mode, times=times)
    if any(bool(answer["counted"]) == (mode == "bypassed") for answer in answers):
        raise ActorcommError(f"the statistics were not {mode}, to judge by what they counted")
    return max(answer["seconds"] for answer in answers), answers


def interval_of_median(values):
    """It holds the true median 95% of the time, whatever the noise is like. It takes six values."""
    ordered, count = sorted(values), len(values)
    outside, chance = 0, 1
    while 40 * chance <= 2**count:
        outside += 1
        chance += math.comb(count, outside)
    return [ordered[outside - 1], ordered[-outside]]


def time_directly(crew, times):
    """For each call or step, on the rank that spent most."""
    seconds, answers = take_turn(crew, "timed", times)
    worst = max(answers, key=lambda answer: sum(answer["spent_s"].values()))
    parts = {
        name: {"calls": worst["calls"][name] / times, "seconds": spent / times}
        for name, spent in sorted(worst["spent_s"].items(), key=lambda item: -item[1])
    }
    cost = sum(part["seconds"] for part in parts.values())
    return {"steps": times, "seconds": cost, "share": cost / seconds, "parts": parts}


def measure(case, pairs, direct_s):
    placement = Placement.on_loopback(RANKS, 1, "auto")
    script = ["-m", "benchmarks.overhead_rank", case]
    with placement.commands(script) as commands, Crew(case, commands) as crew:
        for _ in range(RANKS):
            crew.accept(TIMEOUT_S + 2 * direct_s)
        take_turn(crew, "real", 3 * TIMES[case])
        turns = {"real": [], "bypassed": []}
        for number in range(pairs):
            for mode in reversed(turns) if number % 2 else turns:
                turns[mode].append(take_turn(crew, mode, TIMES[case])[0])
        bare = statistics.median(turns["bypassed"])
        # Timers would cost an all-reduce more than what they time.
        direct = None if case == ALL_REDUCE else time_directly(crew, math.ceil(direct_s / bare))
    differences = [real - bypassed for real, bypassed in zip(*turns.values(), strict=True)]
    return {
        "case": case,
        "pairs": pairs,
        "real_s": statistics.median(turns["real"]),
        "bypassed_s": bare,
        "difference_s": statistics.median(differences),
        "interval_s": interval_of_median(differences),
        "target_s": TARGET_S if case == ALL_REDUCE else TARGET_SHARE * bare,
        "direct": direct,
    }


def show(figures):
    def cost(seconds):
        if figures["case"] == ALL_REDUCE:
            return f"{seconds * 1e6:+.2f} µs"
        return f"{seconds / figures['bypassed_s']:+.2%}"

    (low, high), target = figures["interval_s"], figures["target_s"]
    verdict = "met" if high < target else "MISSED" if low > target else "the noise hides it"
    print(
        f"{figures['case']}: {figures['real_s'] * 1e6:,.2f} µs, and "
        f"{figures['bypassed_s'] * 1e6:,.2f} µs bypassed; {figures['pairs']} pairs of turns\n"
        f"  paired difference {cost(figures['difference_s'])} (95%: {cost(low)} to {cost(high)}); "
        f"target under {cost(target)}: {verdict}"
    )
    if direct := figures["direct"]:
        verdict = "met" if direct["share"] < TARGET_SHARE else "MISSED"
        print(
            f"  timed directly, over {direct['steps']} steps: {direct['seconds'] * 1e6:,.1f} µs a "
            f"step, or {direct['share']:.3%}: {verdict}"
        )
        for name, part in direct["parts"].items():
            print(f"    {name:22}{part['calls']:6.2f} calls{part['seconds'] * 1e6:8.1f} µs")


def panel_of(figures):
    low, high = figures["interval_s"]
    costs = {"paired difference": figures["difference_s"], "95%: from": low, "95%: to": high}
    if figures["direct"]:
        costs["timed directly"] = figures["direct"]["share"] * figures["bypassed_s"]
    is_step = figures["case"] != ALL_REDUCE
    unit, factor = ("% of a step", 100 / figures["bypassed_s"]) if is_step else ("µs", 1e6)
    series = {"": {name: factor * seconds for name, seconds in costs.items()}}
    title = f"{figures['case']}, which takes {figures['bypassed_s'] * 1e6:,.1f} µs"
    return plots.Bars(title, unit, series, dict.fromkeys(costs, factor * figures["target_s"]))


@app.command()
def cost(
    cases: Annotated[str, typer.Option(help="Separated by commas.")] = ",".join(TIMES),
    pairs: Annotated[
        int | None, typer.Option(min=6, max=10_000, help=f"Of turns.  [default: {PAIRS}]")
    ] = None,
    direct: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds of steps that are timed directly.")
    ] = 20.0,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time an all-reduce of 8 bytes and two models' steps, with the statistics and without."""
    names = [word.strip() for word in cases.lower().split(",")]
    for name in names:
        require_choice("each case", name, TIMES)
    measured = []
    for name in names:
        measured.append(measure(name, pairs or PAIRS[name], direct))
        if not as_json:
            show(measured[-1])
    if as_json:
        print(json.dumps(measured, indent=1))
    plots.draw(plot, f"What the statistics cost on {RANKS} ranks", [*map(panel_of, measured)])


if __name__ == "__main__":
    try:
        app()
    except ActorcommError as error:
        print(f"benchmarks.overhead: {error}", file=sys.stderr)
        sys.exit(2)
