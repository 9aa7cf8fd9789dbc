"""The plot of the actors."""

from collections.abc import Mapping, Sequence
from typing import Any

from actorcomm.cli.bench.actors.measure import Rate
from actorcomm.cli.bench.plots import Bars, Lines, Panel


def panels_of(rates: Sequence[Rate], floods: Mapping[str, Any]) -> list[Panel]:
    speeds: dict[str, dict[str, float]] = {}
    for rate in rates:
        speeds.setdefault(rate.library, {})[rate.case] = rate.per_second
    memory: dict[str, dict[float, float]] = {
        place: {number: nbytes / 1e6 for number, nbytes in enumerate(flood["bytes"], 1)}
        for place, flood in floods.items()
    }
    return [
        Bars("speed", "messages a second", speeds, log=True),
        Lines("memory, with a sender ten times faster than its receiver", "reading", "MB", memory),
    ]
