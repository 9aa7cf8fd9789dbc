"""Carries packets between ranks, in the time that the links and their queues take."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from actorcomm.schedules.network import Link, Pair, pair
from actorcomm.testing.network import Network
from actorcomm.testing.process import Process
from actorcomm.testing.scheduler import Scheduler


class Fabric:
    """A packet queues three times: to leave its node, for its link, and to enter the other node.

    The three overlap, so an idle path takes its latency plus the bytes at its lowest rate.
    Within a node, each rank has a way out and a way in of its own.
    """

    def __init__(self, network: Network, nodes: Sequence[int], scheduler: Scheduler) -> None:
        self._network, self._nodes, self._scheduler = network, nodes, scheduler
        self._pairs = dict(network.pairs)
        self._uplink_rates: dict[int, float] = {}
        self._free_at: dict[tuple[object, ...], float] = defaultdict(float)
        self.bytes_sent = self.bytes_between_nodes = 0

    def link(self, a: int, b: int) -> Link:
        usual = self._network.within if a == b else self._network.between
        return self._pairs.get(pair(a, b), usual)

    def set_link(self, nodes: Pair, link: Link) -> None:
        self._pairs[nodes] = link
        self._uplink_rates.clear()

    def carry(self, sender: int, receiver: int, nbytes: int, arrive: Callable[[], None]) -> None:
        a, b, scheduler = self._nodes[sender], self._nodes[receiver], self._scheduler
        latency_s, rate = self.link(a, b)
        self.bytes_sent += nbytes
        way_in: tuple[object, ...]
        if a == b:
            start, end = self._take(("from rank", sender), scheduler.now, nbytes / rate)
            way_in, entering_s = ("to rank", receiver), nbytes / rate
        else:
            self.bytes_between_nodes += nbytes
            start, left = self._take(("from", a), scheduler.now, nbytes / self._uplink_rate(a))
            start, end = self._take(("link", a, b), start, nbytes / rate)
            end, way_in, entering_s = max(left, end), ("to", b), nbytes / self._uplink_rate(b)

        def enter() -> None:
            _, entered = self._take(way_in, scheduler.now, entering_s)
            scheduler.at(max(entered, end + latency_s), arrive)

        scheduler.at(start + latency_s, enter)

    def _take(
        self, way: tuple[object, ...], earliest: float, seconds: float
    ) -> tuple[float, float]:
        start = max(earliest, self._free_at[way])
        self._free_at[way] = start + seconds
        return start, start + seconds

    def _uplink_rate(self, node: int) -> float:
        if node not in self._uplink_rates:
            special = [v for (a, b), v in self._pairs.items() if a != b and node in (a, b)]
            usual = [self._network.between] * (len(special) < self._nodes[-1])
            self._uplink_rates[node] = max(link.bandwidth for link in special + usual)
        return self._uplink_rates[node]


@dataclass(slots=True)
class _Packet:
    content: Any
    has_come: bool = False


class Stream:
    """Packets from one process to one rank, in order. A sender never waits for room."""

    def __init__(self, fabric: Fabric, receiver: int) -> None:
        self._fabric, self._receiver = fabric, receiver
        self._in_flight: deque[_Packet] = deque()
        self._moved = 0
        self.arrived: deque[Any] = deque()
        self.on_arrival: Callable[[], None] | None = None

    def moved(self) -> int:
        """A count that grows while packets are on their way."""
        self._moved += bool(self._in_flight)
        return self._moved

    def send(self, sender: Process, content: object, nbytes: int) -> None:
        def arrive() -> None:
            packet.has_come = True
            while self._in_flight and self._in_flight[0].has_come:
                first = self._in_flight.popleft()
                if not sender.loses_bytes:
                    self.arrived.append(first.content)
                    self._moved += 1
            if self.on_arrival is not None:
                self.on_arrival()

        self._in_flight.append(packet := _Packet(content))
        self._fabric.carry(sender.member.rank, self._receiver, nbytes, arrive)
