"""The plot of the collectives: a panel for each table."""

from collections.abc import Sequence

from actorcomm.cli.bench.figures import Row
from actorcomm.cli.bench.plots import Bars, Lines, Panel
from actorcomm.cli.bench.report import title_of
from actorcomm.cli.bench.sizes import format_size

MAX_TICKS = 7


def panel_of(rows: Sequence[Row]) -> Panel:
    times: dict[str, dict[float, float]] = {}
    for row in rows:
        times.setdefault(row.algorithm or row.library, {})[row.nbytes] = row.seconds * 1e6
    title, sizes = title_of(rows[0]), sorted({row.nbytes for row in rows})
    if len(sizes) == 1:
        group = format_size(sizes[0]) if sizes[0] else ""
        return Bars(title, "time, µs", {name: {group: t[sizes[0]]} for name, t in times.items()})
    ticks: dict[float, str] = {}
    room = (sizes[-1] / sizes[0]) ** (1 / MAX_TICKS)  # that a label needs, as a factor
    for size in reversed(sizes):
        if not ticks or size * room <= min(ticks):
            ticks[size] = format_size(size)
    return Lines(title, "size", "time, µs", times, ticks, log_x=True, log_y=True)
