"""The plot of the recoveries."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from actorcomm.cli.bench.plots import Bars


def panel_of(rows: Sequence[Mapping[str, Any]]) -> Bars:
    """A library that got stuck has no bar there, and the title says so."""
    medians: dict[str, dict[str, float]] = {library: {} for library in rows[0]["stalls_s"]}
    title = "the longest gap between all-reduces"
    for row in rows:
        for library, stalls in row["stalls_s"].items():
            if None in stalls:
                title += f"\n{library} got stuck after {row['fault']}"
            else:
                medians[library][row["fault"]] = 1e3 * statistics.median(stalls)
    targets = {row["fault"]: 1e3 * row["target_s"] for row in rows if row["target_s"]}
    return Bars(title, "median, ms", medians, targets, log=any(medians.values()))
