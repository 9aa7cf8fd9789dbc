"""The figures of scaling, as tables and as panels."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from actorcomm.cli.bench.plots import Lines
from actorcomm.cli.bench.scaling.measure import SLEEP, Row

_HEADINGS = ("step (ms)", "samples/s", "efficiency", "its range", "communication", "weight error")


def print_table(rows: Sequence[Row], sleep_s: float, rounds: int) -> None:
    """The rows are of one workload, and the first is of one rank."""
    columns = (Column(heading, justify="right") for heading in _HEADINGS)
    table = Table("job", *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        spread = f"{min(row.efficiency_by_round):.0%} to {max(row.efficiency_by_round):.0%}"
        table.add_row(
            row.placement if row.ranks > 1 else "1 rank",
            f"{row.step_seconds * 1e3:,.1f}",
            f"{row.samples_per_second:,.0f}",
            f"{row.efficiency:.1%}",
            spread if row.ranks > 1 else "",
            f"{row.communication_share:.1%}",
            f"{row.weight_error:.1e}",
        )
    name, samples = rows[0].workload, rows[0].global_batch
    how = f"{sleep_s:g} s of sleep" if name == SLEEP else "one thread"
    title = f"{name}: {samples} samples and {how} for each rank; median of {rounds} turns"
    Console(markup=False, highlight=False, width=200).print(title, table)


def caveat_for(rows: Sequence[Row], cores: int) -> str | None:
    if not (crowded := sorted({row.ranks for row in rows if row.ranks > cores})):
        return None
    return (
        f"With {', '.join(map(str, crowded))} ranks, they outnumber the cores ({cores}). There "
        f"only the workload {SLEEP} says how a job scales, and waiting for a core counts as "
        "communication."
    )


def panels_of(rows: Sequence[Row]) -> list[Lines]:
    def panel(title: str, unit: str, figure: str, factor: float, log_y: bool = False) -> Lines:
        series: dict[str, dict[float, float]] = {}
        for row in rows:
            series.setdefault(row.workload, {})[row.ranks] = factor * getattr(row, figure)
        ticks: dict[float, str] = {row.ranks: str(row.ranks) for row in rows}
        return Lines(title, "ranks", unit, series, ticks, log_x=True, log_y=log_y)

    return [
        panel("throughput", "samples a second", "samples_per_second", 1, log_y=True),
        panel("scaling efficiency", "% of ranks times one rank's throughput", "efficiency", 100),
        panel("exposed communication", "% of a step", "communication_share", 100),
    ]
