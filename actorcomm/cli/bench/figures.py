"""The figures that follow from the measured times."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from actorcomm.cli.bench.collectives import COLLECTIVES
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.turns import Case, Rival, Timing

MEAN_FROM_BYTES = 64 << 10


@dataclass(frozen=True)
class Row:
    collective: str
    nbytes: int
    in_place: bool
    library: str
    seconds: float
    algorithm_gb_s: float
    bus_gb_s: float
    our_speedup: float | None  # for a peer: its time over ours
    line_rate_share: float | None
    algorithm: str | None
    ran_most: str | None
    auto_over_best_fixed: float | None  # of their times


@dataclass(frozen=True)
class Mean:
    """Geometric, over the sizes from `MEAN_FROM_BYTES` up."""

    collective: str
    in_place: bool
    library: str
    our_speedup: float


def rows_of(
    case: Case, rivals: Sequence[Rival], timings: Sequence[Timing], placement: Placement
) -> list[Row]:
    """The first rival is our `auto`."""
    collective, sites, line_rate = COLLECTIVES[case.collective], placement.sites, None
    if placement.bits_per_second and collective.has_data:
        line_rate = placement.bits_per_second / 8
    link_bytes = collective.link_bytes(case.nbytes, len(sites), sites[0].ranks)
    pairs, ours = list(zip(rivals, timings, strict=True)), timings[0].seconds
    fixed = [timing.seconds for rival, timing in pairs[1:] if rival.algorithm]
    rows = []
    for (crew, algorithm), timing in pairs:
        seconds, is_auto = timing.seconds / collective.trips, algorithm == "auto"
        rate = case.nbytes / seconds / 1e9
        row = Row(
            *case,
            library=crew.name,
            seconds=seconds,
            algorithm_gb_s=rate,
            bus_gb_s=rate * collective.traffic(placement.ranks),
            our_speedup=None if crew is rivals[0].crew else timing.seconds / ours,
            line_rate_share=link_bytes / seconds / line_rate if line_rate else None,
            algorithm=algorithm,
            ran_most=timing.ran.most_common(1)[0][0] if is_auto else None,
            auto_over_best_fixed=ours / min(fixed) if is_auto else None,
        )
        rows.append(row)
    return rows


def means_of(rows: Sequence[Row]) -> list[Mean]:
    speedups: dict[tuple[str, bool, str], list[float]] = {}
    for row in rows:
        if row.our_speedup is not None and row.nbytes >= MEAN_FROM_BYTES:
            key = row.collective, row.in_place, row.library
            speedups.setdefault(key, []).append(row.our_speedup)
    return [Mean(*key, statistics.geometric_mean(ratios)) for key, ratios in speedups.items()]
