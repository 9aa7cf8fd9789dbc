"""An all-gather with rank 0 as its hub, which ends in time and tells all ranks what went wrong.

Strangers may read and write where ranks meet, so no value is secret, and none is trusted.
"""

import abc
import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from actorcomm.errors import Disconnected, name_ranks

FIRST_NOTICE_S = 10.0
LATECOMERS_S = 3.0  # for which bad news waits for the ranks that have yet to hear it
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.001, 0.25
MAX_NAMED = 10

T = TypeVar("T")

log = logging.getLogger("actorcomm")


class Entry(NamedTuple):
    rank: int
    size: int
    value: bytes
    patience: float  # the seconds for which it will go on waiting


class Verdict(NamedTuple):
    values: list[bytes]
    trouble: str = ""


class Roll:
    """Who has come, as rank 0 sees it."""

    def __init__(self, own: Entry) -> None:
        self._size, self._values, self._count = own.size, {own.rank: own.value}, 1
        self._start = time.monotonic()
        self._deadline = self._start + own.patience
        self._trouble = ""

    @property
    def is_closed(self) -> bool:
        return self._count >= self._size or time.monotonic() >= self._deadline

    @property
    def missing(self) -> str:
        ranks = [rank for rank in range(self._size) if rank not in self._values]
        more = f" and {len(ranks) - MAX_NAMED} more" if len(ranks) > MAX_NAMED else ""
        return name_ranks(ranks[:MAX_NAMED]) + more

    def add(self, entry: Entry) -> None:
        self._count += 1
        self._deadline = min(self._deadline, time.monotonic() + entry.patience)
        if entry.size != self._size or not 0 <= entry.rank < self._size:
            self.spoil(
                f"the job's size is {self._size} on rank 0 but {entry.size} on rank {entry.rank}; "
                "give all ranks the same WORLD_SIZE, and each job a MASTER_PORT of its own"
            )
        elif entry.rank in self._values:
            self.spoil(
                f"two processes say that they are rank {entry.rank}; give each its own RANK, and "
                "each job a MASTER_PORT of its own"
            )
        else:
            self._values[entry.rank] = entry.value

    def spoil(self, trouble: str) -> None:
        self._trouble = self._trouble or trouble
        self._deadline = min(self._deadline, time.monotonic() + LATECOMERS_S)

    def verdict(self, place: str) -> Verdict:
        if self._trouble:
            return Verdict([], self._trouble)
        if len(self._values) < self._size:
            return Verdict([], absence(self.missing, place, time.monotonic() - self._start))
        return Verdict([self._values[rank] for rank in range(self._size)])


class Meeting(abc.ABC):
    """All its rounds together take `timeout` seconds at most, and a moment to spread the news."""

    def __init__(self, rank: int, size: int, timeout: float, place: str) -> None:
        self.rank, self.size, self._place = rank, size, place
        self.hub_hosts: Sequence[str] = ()  # by which this rank has reached rank 0's host
        self._start = time.monotonic()
        self._deadline, self._notice_after = self._start + timeout, FIRST_NOTICE_S

    def all_gather(self, value: bytes) -> list[bytes]:
        if self.rank == 0 and self._preside():
            roll = Roll(self._entry(value))
            for pause in self._pauses():
                self._collect(roll, pause)
                if roll.is_closed:
                    break
                self._remind(roll)
            self._announce(verdict := roll.verdict(self._place))
        else:
            verdict = self._attend(value)
        if verdict.trouble or len(verdict.values) != self.size:
            raise Disconnected(verdict.trouble or f"a stranger has answered {self._place}")
        return verdict.values

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _preside(self) -> bool:
        """Open a round as its hub. False if another process is that already."""

    @abc.abstractmethod
    def _collect(self, roll: Roll, pause: float) -> None:
        """Add the entries that have come, or wait up to `pause` seconds for one."""

    @abc.abstractmethod
    def _announce(self, verdict: Verdict) -> None: ...

    @abc.abstractmethod
    def _attend(self, value: bytes) -> Verdict: ...

    @property
    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _entry(self, value: bytes) -> Entry:
        return Entry(self.rank, self.size, value, self._time_left)

    def _pauses(self) -> Iterator[float]:
        """They grow with the wait, so a quick start stays quick and a long one costs little."""
        start = time.monotonic()
        while True:
            yield min(max((time.monotonic() - start) / 20, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def _remind(self, roll: Roll | None) -> None:
        if (waited := time.monotonic() - self._start) >= self._notice_after:
            self._notice_after *= 4
            who = "rank 0" if roll is None else roll.missing
            log.warning("rank %d has waited %.0f s for %s %s", self.rank, waited, who, self._place)

    def _without_hub(self) -> Verdict:
        return Verdict([], absence("rank 0", self._place, time.monotonic() - self._start))


def absence(who: str, place: str, seconds: float) -> str:
    return (
        f"{who} did not come in {seconds:.0f} s {place}. Check that every rank has started and "
        "connects, with the same address and size, or raise op_timeout in connect(), or timeout in "
        "init_process_group()"
    )


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise Disconnected(
            f"a message where the ranks meet makes no sense ({error}); install the same version "
            "of actorcomm on all hosts, and give the job an address of its own"
        ) from None
