"""The plot of the codecs."""

from collections.abc import Mapping, Sequence
from typing import Any

from actorcomm.cli.bench.plots import Bars, Panel

Rows = Sequence[Mapping[str, Any]]


def panels_of(contests: Rows, surveys: Rows) -> list[Panel]:
    def by_codec(figure: str, factor: float = 1) -> dict[str, float]:
        return {row["codec"].replace(",", ",\n"): factor * row[figure] for row in surveys}

    cases = {f"{row['case']}\nbeside {row['rival']}": row for row in contests}
    speeds, targets = ({c: row[key] for c, row in cases.items()} for key in ("speed", "target"))
    times = {way: by_codec(f"{way}_seconds", 1e3) for way in ("encode", "decode")}
    return [
        Bars("our speed", "times the rival's", {"": speeds}, targets, log=True),
        Bars("time", "ms", times),
        Bars("compression", "ratio", {"": by_codec("ratio")}, log=True),
        Bars("error on noise", "relative error", {"": by_codec("error")}, log=True),
    ]
