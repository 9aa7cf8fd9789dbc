"""Memory, descriptors and threads of the processes that live through many faults."""

import contextlib
import statistics
from collections import defaultdict
from typing import NamedTuple

import psutil

FEWEST_SAMPLES = 40
# What may be added from the second quarter of a life to its last. The first warms up.
# A rank's pool may hold two more of the workload's largest arrays at one time than at another.
SLACK = {"MiB": 4.0, "descriptors": 6, "threads": 2}


class Trend(NamedTuple):
    process: str
    unit: str
    samples: int
    early: float
    late: float

    @classmethod
    def of(cls, process, unit, values):
        """Low quantiles, since what was just given up is often held for some seconds more."""
        quarter = len(values) // 4
        parts = values[quarter : 2 * quarter], values[-quarter:]
        return cls(process, unit, len(values), *(statistics.quantiles(part)[0] for part in parts))

    @property
    def is_flat(self):
        return self.late <= self.early + SLACK[self.unit]

    def __str__(self):
        change = f"{self.early:.1f} to {self.late:.1f} {self.unit}"
        return f"{self.process}: {change} in {self.samples} episodes"


class Gauges:
    def __init__(self):
        self._series = defaultdict(list)

    def sample(self, fleet, sites):
        named = {f"node {site.node.pid}": psutil.Process(site.node.pid) for site in sites}
        named |= {f"rank {rank.who}": rank.process for rank in fleet.ranks(sites)}
        for name, process in named.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                figures = (
                    process.memory_info().rss / 2**20,
                    process.num_fds(),
                    process.num_threads(),
                )
                for unit, figure in zip(SLACK, figures, strict=True):
                    self._series[name, unit].append(figure)
                fleet.note("gauge", process=name, figures=figures)

    def trends(self):
        series = self._series.items()
        return [Trend.of(*key, values) for key, values in series if len(values) >= FEWEST_SAMPLES]
