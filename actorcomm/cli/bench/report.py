"""A benchmark's figures, as tables or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from actorcomm.cli.bench.collectives import COLLECTIVES
from actorcomm.cli.bench.cuda import TARGET, TARGET_FROM_BYTES
from actorcomm.cli.bench.figures import MEAN_FROM_BYTES, Row, means_of
from actorcomm.cli.bench.sizes import format_size

_WIDTH = 200  # Rich would cut figures short to fit a narrower one.
_NAMES = ("library", "algorithm", "ran most")


def print_json(rows: Sequence[Row], caveat: str | None) -> None:
    means = [asdict(mean) for mean in means_of(rows)]
    figures = {"rows": [asdict(row) for row in rows], "means": means, "caveat": caveat}
    print(json.dumps(figures, indent=1))


def print_table(rows: Sequence[Row], conditions: str) -> None:
    """The rows are of one collective, and all in place or none."""
    first, console = rows[0], Console(markup=False, highlight=False, width=_WIDTH)
    console.print(f"{title_of(first)}: {conditions}")
    rival = first.library, first.algorithm
    lines = [_cells(row, shows_size=(row.library, row.algorithm) == rival) for row in rows]
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _NAMES else "right")
    for line in lines:
        table.add_row(*(line[heading] for heading in headings))
    console.print(table)
    for mean in means_of(rows):
        console.print(
            f"  {mean.our_speedup:.2f}x the speed of {mean.library}: "
            f"geometric mean from {format_size(MEAN_FROM_BYTES)} up"
        )
    large = [row for row in rows if row.library == "NCCL" and row.nbytes >= TARGET_FROM_BYTES]
    if speedups := [row.our_speedup for row in large if row.our_speedup]:
        console.print(
            f"  {min(speedups):.2f}x the speed of NCCL: the lowest from "
            f"{format_size(TARGET_FROM_BYTES)} up, where the target is {TARGET:.2f}x"
        )
    console.print()


def title_of(row: Row) -> str:
    if not COLLECTIVES[row.collective].in_place_too:
        return row.collective
    return f"{row.collective}, {'in place' if row.in_place else 'out of place'}"


def _cells(row: Row, shows_size: bool) -> dict[str, str]:
    """A column in which all cells are empty is left out."""
    return {
        "size": format_size(row.nbytes) if shows_size and row.nbytes else "",
        "library": row.library,
        "algorithm": row.algorithm or "",
        "time (µs)": f"{row.seconds * 1e6:,.1f}",
        "algbw (GB/s)": _cell("{:.3f}", row.algorithm_gb_s),
        "busbw (GB/s)": _cell("{:.3f}", row.bus_gb_s),
        "of line rate": _cell("{:.1%}", row.line_rate_share),
        "our speed": _cell("{:.2f}x", row.our_speedup),
        "time / best fixed": _cell("{:.2f}", row.auto_over_best_fixed),
        "ran most": row.ran_most or "",
    }


def _cell(template: str, figure: float | None) -> str:
    return template.format(figure) if figure else ""
