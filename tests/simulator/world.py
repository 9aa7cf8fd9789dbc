"""One schedule: a job, its network and its faults, all drawn from one seed."""

import asyncio
import random
from collections import Counter, defaultdict
from typing import NamedTuple

from actorcomm.actors.platform import Platform, this_thread
from tests.simulator.agenda import Agenda, Process
from tests.simulator.arbiter import Arbiter
from tests.simulator.faults import (
    OF_LINKS,
    OF_NODES,
    OF_PAYLOADS,
    OF_PROGRESS,
    OF_RANKS,
    OF_THE_ARBITER,
    PATIENCE_S,
    Faults,
)
from tests.simulator.network import Network
from tests.simulator.node import Node
from tests.simulator.oracle import Oracle
from tests.simulator.script import draw_step
from tests.simulator.transport import Medium

MAX_NODES = 8  # lives, in one world


class Climate(NamedTuple):
    name: str
    faults: tuple[str, ...]
    nodes: tuple[int, ...]
    ranks: tuple[int, ...]  # on each node
    steps: int


CLIMATES = (
    Climate("one host", OF_RANKS, (1,), (2, 3, 3, 4), 3),
    Climate("ranks", (*OF_RANKS, *OF_PAYLOADS), (2, 2, 3), (1, 1, 2), 3),
    Climate("stalls", (*OF_PROGRESS, "kill", "freeze"), (1, 1, 2), (2, 3), 2),
    Climate("nodes", (*OF_NODES, *OF_LINKS, "kill"), (2, 3, 3), (0, 1, 1, 2), 2),
    Climate("votes", (*OF_LINKS, "storm", "kill_node", "freeze_node"), (3, 4, 5), (0, 0, 1), 2),
    Climate("arbiter", (*OF_NODES, *OF_LINKS, *OF_THE_ARBITER), (2, 2, 3, 4), (0, 1, 1), 2),
    Climate("storms", ("storm", "storm", "storm", "join"), (3, 3, 4, 5), (0, 0, 1), 1),
    Climate("storms with an arbiter", ("storm", "storm", "empty_the_arbiter"), (2, 3), (0, 1), 1),
    Climate("all", (*OF_RANKS, *OF_PROGRESS, *OF_NODES, *OF_LINKS), (1, 2, 3, 4), (0, 1, 1, 2), 2),
)


class World(Process):
    """`trace` gets a time, a subject, a verb and an object for all that happens."""

    def __init__(self, seed, trace=None):
        super().__init__(self)
        self.agenda, self.seen, self._trace = Agenda(), Counter(), trace
        self.agenda.deadline = PATIENCE_S
        self.rng = rng = random.Random(seed)
        self.climate = climate = CLIMATES[seed % len(CLIMATES)]
        self.nodes, self.ranks, self.media = [], [], defaultdict(Medium)
        self.on_failure = rng.choice(["raise", "shrink"])
        self.shares_memory, self.closes_groups = rng.random() < 0.7, rng.random() < 0.2
        # Elsewhere it is too long to cover up a hang.
        self.is_impatient = "stay_away" in climate.faults
        self.op_timeout = 2.0 if self.is_impatient else 1800.0
        self.thread_s, self.pipe_s, self.payload_s, self.control_s = (
            rng.choice([3e-5, 2e-4, 1e-3]) for _ in range(4)
        )
        self.payload_s *= 1 if self.is_impatient else rng.choice([1, 8])
        self.start_s, self.compute_s = rng.choice([1e-4, 2e-3]), rng.choice([1e-4, 4e-3])
        self.steps = [draw_step(rng) for _ in range(climate.steps)]
        self.arbiter = Arbiter(self) if "arbiter" in climate.name else None
        self.network, self.oracle = Network(self), Oracle(self)
        self.faults = Faults(self, climate.faults, rng.choice([1, 2, 2, 3, 3, 4]))
        counts = [rng.choice(climate.ranks) for _ in range(rng.choice(climate.nodes))]
        counts[-1] += max(0, 2 - sum(counts))
        start_ranks = max(1, sum(counts) - (rng.random() < 0.25))
        self.min_ranks = rng.choice([0, 0, 0, 0, start_ranks, start_ranks - 1])
        sizes = f"ranks {counts}, of which {start_ranks} start and {self.min_ranks} are needed"
        self.note(climate.name, self.on_failure, f"{sizes}; steps {self.steps}")
        Node(self, counts[0]).found(start_ranks, rng.choice([0, 1, 2, 2]), self.min_ranks)
        for count in counts[1:]:
            self.after(self.lag(self.control_s), self.add_node, count)

    def add_node(self, ranks, host=None):
        if len(self.nodes) < MAX_NODES:
            Node(self, ranks, host)

    def lag(self, median):
        """One in ten is eight times as long, and the longest fifty times."""
        draw = self.rng.random()
        return median * draw / (1.02 - draw)

    def note(self, subject, verb, detail=None):
        if self._trace is not None:
            self._trace(self.agenda.now, subject, verb, detail)

    def moment(self, name, subject, detail=None):
        """Something has happened that a fault may be waiting for."""
        self.seen[name] += 1
        if self._trace is not None:
            self._trace(self.agenda.now, subject, name, detail)
        if name in self.faults.awaited:
            self.faults.count_down(name, subject)


def play(seed, trace=None):
    """Raises `Broken`, or whatever the real code does. Returns what was seen to happen."""

    async def run():  # An engine has to be built on a loop, though nothing here uses one.
        world = World(seed, trace)
        this_thread.platform = _VirtualTime(world.agenda)
        world.oracle.conclude(world.agenda.run())
        return world.seen

    loop, platform = asyncio.new_event_loop(), this_thread.platform
    try:
        return loop.run_until_complete(run())
    finally:
        this_thread.platform = platform
        loop.close()


class _VirtualTime(Platform):
    def __init__(self, agenda):
        self._agenda = agenda

    def now(self):
        return self._agenda.now
