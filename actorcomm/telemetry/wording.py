"""Figures as people read them."""

from collections.abc import Iterable, Sequence

from actorcomm.errors import printable

ABSENT = "-"


def size(nbytes: float | None) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def speed(bytes_per_second: float | None) -> str:
    return _scaled(bytes_per_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s"))


def duration(seconds: float | None) -> str:
    if seconds is not None and seconds >= 1:
        return f"{number(seconds)} s"
    return _scaled(None if seconds is None else seconds * 1e6, 1000, ("µs", "ms", "s"))


def share(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{fraction:.0%}"


def number(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """A row of one cell may be of any width. No cell can give the terminal an order."""
    cells = [[*map(printable, row)] for row in rows]
    columns = zip(*(row for row in cells if len(row) > 1), strict=True)
    widths = [max(map(len, column)) for column in columns] or [0]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _scaled(value: float | None, step: int, units: Sequence[str]) -> str:
    if value is None:
        return ABSENT
    power = next((n for n in range(len(units)) if value < step ** (n + 1)), len(units) - 1)
    return f"{number(value / step**power)} {units[power]}"
