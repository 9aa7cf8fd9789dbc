"""The messages that have arrived, and that no `recv` has taken yet."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from actorcomm.protocol.messages import Member

# Past either, no more is read from that sender, whose sends then wait.
MAX_BYTES_PER_SENDER = 1 << 30
MAX_MESSAGES_PER_SENDER = 65_536


class Message(NamedTuple):
    serial: int  # in the order of arrival
    sender: Member
    era: int  # the view of the sender's last sync
    address: Hashable  # its group and its tag
    nbytes: int
    read: Callable[[], Any]


class Inbox:
    def __init__(self) -> None:
        self._piles: dict[Hashable, dict[int, deque[Message]]] = {}
        self._serials = itertools.count()
        self._counts: Counter[int] = Counter()
        self._nbytes: Counter[int] = Counter()

    @property
    def is_full_for_anyone(self) -> bool:
        return not all(map(self.has_room, self._counts))

    def has_room(self, rank: int) -> bool:
        few = self._counts[rank] < MAX_MESSAGES_PER_SENDER
        return few and self._nbytes[rank] < MAX_BYTES_PER_SENDER

    def add(
        self, sender: Member, era: int, address: Hashable, nbytes: int, read: Callable[[], Any]
    ) -> None:
        message = Message(next(self._serials), sender, era, address, nbytes, read)
        self._pile(message).append(message)

    def put_back(self, message: Message) -> None:
        pile = self._pile(message)
        earlier = itertools.takewhile(lambda other: other.serial < message.serial, pile)
        pile.insert(sum(1 for _ in earlier), message)

    def take(self, address: Hashable, source: int | None) -> Message | None:
        """The oldest from that rank, or from any."""
        piles = self._piles.get(address, {})
        if source is None:
            source = min(piles, key=lambda rank: piles[rank][0].serial, default=None)
        if source is None or source not in piles:
            return None
        message = piles[source].popleft()
        self._count(message, -1)
        if not piles[source]:
            del piles[source]
        if not piles:
            del self._piles[address]
        return message

    def keep_only(self, wanted: Callable[[Message], bool]) -> None:
        piles = [pile for by_rank in self._piles.values() for pile in by_rank.values()]
        self._piles, self._counts, self._nbytes = {}, Counter(), Counter()
        for message in filter(wanted, itertools.chain(*piles)):
            self._pile(message).append(message)

    def _pile(self, message: Message) -> deque[Message]:
        self._count(message, 1)
        return self._piles.setdefault(message.address, {}).setdefault(message.sender.rank, deque())

    def _count(self, message: Message, sign: int) -> None:
        self._counts[message.sender.rank] += sign
        self._nbytes[message.sender.rank] += sign * message.nbytes
