"""Each part's figures beside their targets."""

import statistics
from collections.abc import Mapping
from typing import Any

from actorcomm.cli.bench.train import bubble, contest, footprint, sleeper
from actorcomm.cli.bench.train.contest import OURS

Figures = Mapping[str, Any]


def print_contest(figures: Figures) -> None:
    rates, by_round = figures["steps_per_second"], figures["speed_by_round"]
    rival, stage = figures["rival"], figures["zero_stage"]
    how = f"zero_stage={stage}, replicas=1, " if stage else ""
    how += f"{rival} on our backend, " if figures["is_backend"] else ""
    print(
        f"{figures['model']} with {figures['optimizer']} on {contest.RANKS} ranks, {how}"
        f"threads={figures['threads']}, beside {rival} on Gloo; median of {len(by_round)} turns"
    )
    _row("steps a second", f"{rates[OURS]:.2f}, and {rival} {rates[rival]:.2f}")
    speed = f"{figures['speed']:.2f}x ({min(by_round):.2f} to {max(by_round):.2f})"
    _row("our speed", speed, f"{figures['target']:.2f}x", figures["speed"] >= figures["target"])
    if (memory := figures["memory"]) is not None:
        peaks, most = memory["peak_bytes_per_rank"], memory["target_bytes"]
        both = f"{_mib(peaks[OURS])}, and DDP {_mib(peaks[rival])}"
        target = "" if figures["is_backend"] else f"at most {_mib(most)}"  # It is the Trainer's.
        _row("a rank's peak memory", both, target, peaks[OURS] <= most)
        _row("our node, which is not in that", _mib(memory["node_bytes"]))
    elif not stage:
        _row("memory", "only Linux can tell")
    _row("weights differ by", f"{figures['weight_difference']:.1e} of their change")


def print_kills(figures: Figures) -> None:
    kills, seconds = figures["kills"], figures["seconds"]
    print(f"{_sleepers(figures)}; SIGKILLs in {seconds:.1f} s: {kills}")
    _share("of what living ranks could give", figures["share_of_living_ranks"], figures["target"])
    _row(f"of {sleeper.RANKS} ranks that never die", f"{figures['share_of_all_ranks']:.1%}")
    _row("a replacement connects after", f"{statistics.median(figures['absences_s']):.2f} s")
    _audit(figures)


def print_balance(figures: Figures) -> None:
    balanced, unbalanced = figures["balanced"], figures["unbalanced"]
    print(f"{_sleepers(figures)}, but one is {figures['slowdown']} times slower")
    _share("of the ideal, with balance=True", balanced["share_of_ideal"], figures["target"])
    _row("of the ideal, without", f"{unbalanced['share_of_ideal']:.1%}")
    _row("balanced shares of the last step", ", ".join(map(str, balanced["shares"])))
    _audit(balanced)


def print_footprint(figures: Figures) -> None:
    print(
        f"a rank's peak memory, for {figures['parameters'] / 1e6:.1f} million parameters with "
        f"fp32 Adam on {footprint.RANKS} ranks"
    )
    for job in figures["jobs"]:
        stage, peak, formula = job["zero_stage"], job["steps_bytes"], job["formula_bytes"]
        name = f"stage {stage}, replicas={job['replicas']}" if stage else "stage 0"
        target = f"{_mib(formula)} ± {figures['tolerance']:.0%}" if stage else ""
        is_met = abs(peak / formula - 1) <= figures["tolerance"]
        _row(name, f"{_mib(peak)}, {peak / formula:.2f}x the formula", target, is_met)
        _row("  before the first step", _mib(job["start_bytes"]))
    _row("losses differ from stage 0's by", f"{figures['loss_difference']:.1e} of their change")


def print_bubble(figures: Figures) -> None:
    formula, tolerance = figures["formula"], figures["tolerance"]
    print(
        f"a pipeline of {bubble.STAGES} ranks and {bubble.CHUNKS} chunks, whose stages sleep for "
        f"{figures['chunk_s']:g} s a chunk; median of {figures['steps']} steps"
    )
    target = f"{formula:.1%} ± {100 * tolerance:g} points"
    for schedule, idle in figures["idle_share"].items():
        _row(f"idle time under {schedule}", f"{idle:.1%}", target, abs(idle - formula) <= tolerance)
    _row("relative error of the gradients", f"{figures['gradient_error']:.1e}")


def _sleepers(figures: Figures) -> str:
    return f"{sleeper.RANKS} ranks that sleep for {figures['step_s']:g} s a step"


def _audit(figures: Figures) -> None:
    _row("samples lost, repeated", f"{figures['samples_lost']}, {figures['samples_repeated']}")
    _row("relative error of the weights", f"{figures['weight_error']:.1e}")


def _share(name: str, share: float, target: float) -> None:
    _row(name, f"{share:.1%}", f"{target:.0%}", share >= target)


def _row(name: str, figure: str, target: str = "", is_met: bool = False) -> None:
    verdict = target and f"target {target}: {'met' if is_met else 'MISSED'}"
    print(f"  {name:34}{figure:32}{verdict}".rstrip(), flush=True)


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB"
