"""The plot of training: a panel for each part."""

from collections.abc import Mapping
from typing import Any

from actorcomm.cli.bench.plots import Bars
from actorcomm.cli.bench.train.contest import OURS

Figures = Mapping[str, Any]


def panel_of(part: str, figures: Figures) -> Bars:
    own = {"kills": _kills, "balance": _balance, "memory": _footprint, "bubble": _bubble}
    return own.get(part, _contest)(figures)


def _contest(figures: Figures) -> Bars:
    rates, rival, stage = figures["steps_per_second"], figures["rival"], figures["zero_stage"]
    ours = f"{rival} on our backend" if figures["is_backend"] else OURS
    title = f"{figures['model']} with {figures['optimizer']}"
    title += f", zero_stage={stage}" if stage else ""
    speeds = {ours: rates[OURS], f"{rival}\non Gloo": rates[rival]}
    return Bars(title, "steps a second", {"": speeds}, {ours: figures["target"] * rates[rival]})


def _kills(figures: Figures) -> Bars:
    shares = {
        "of living ranks": 100 * figures["share_of_living_ranks"],
        "of all ranks": 100 * figures["share_of_all_ranks"],
    }
    title = f"SIGKILLs in {figures['seconds']:.0f} s: {figures['kills']}"
    return Bars(title, "throughput, %", {"": shares}, {"of living ranks": 100 * figures["target"]})


def _balance(figures: Figures) -> Bars:
    shares = {name: 100 * figures[name]["share_of_ideal"] for name in ("balanced", "unbalanced")}
    title = f"one rank is {figures['slowdown']} times slower"
    targets = {"balanced": 100 * figures["target"]}
    return Bars(title, "throughput, % of the ideal", {"": shares}, targets)


def _footprint(figures: Figures) -> Bars:
    jobs = {f"stage {j['zero_stage']}, replicas={j['replicas']}": j for j in figures["jobs"]}
    series = {
        name: {label: job[key] / 2**20 for label, job in jobs.items()}
        for name, key in (("measured", "steps_bytes"), ("formula", "formula_bytes"))
    }
    title = f"a rank's peak memory, for {figures['parameters'] / 1e6:.1f} million parameters"
    return Bars(title, "MiB", series)


def _bubble(figures: Figures) -> Bars:
    idle = {schedule: 100 * share for schedule, share in figures["idle_share"].items()}
    targets = dict.fromkeys(idle, 100 * figures["formula"])
    return Bars("a pipeline's bubble", "idle time, %", {"": idle}, targets)
