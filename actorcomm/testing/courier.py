"""Carries the letters of `send` and `recv` over simulated streams."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from actorcomm.arrays.sides import flat_bytes
from actorcomm.protocol.messages import Member
from actorcomm.testing.fabric import Fabric, Stream
from actorcomm.testing.process import Process
from actorcomm.transports.courier import Letter, Mailroom, Route


class PostOffice:
    """One session's streams, which keep letters for a rank that has not connected yet."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.couriers: dict[Member, SimulatedCourier] = {}
        # By receiver, and then by sender.
        self.letters: dict[Member, dict[Member, Stream]] = defaultdict(dict)
        self.confirmations: dict[Member, dict[Member, Stream]] = defaultdict(dict)

    def stream(self, streams: dict[Member, Stream], sender: Member, receiver: Member) -> Stream:
        if sender not in streams:
            streams[sender] = Stream(self._fabric, receiver.rank)
            streams[sender].on_arrival = partial(self._notify, sender, receiver)
        return streams[sender]

    def _notify(self, sender: Member, receiver: Member) -> None:
        if (courier := self.couriers.get(receiver)) is not None:
            courier.collect_soon(sender)


class SimulatedCourier:
    """Implements `Courier`."""

    def __init__(self, process: Process, office: PostOffice, mailroom: Mailroom) -> None:
        self._process, self._office, self._mailroom = process, office, mailroom
        self._me, self._loop = process.member, asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._forgotten: set[Member] = set()
        office.couriers[self._me] = self
        self.resume()

    def send(self, to: Member, route: Route, letter: Letter, arrived: Callable[[], None]) -> None:
        stream = self._office.stream(self._office.letters[to], self._me, to)
        copy = Letter(letter.envelope, flat_bytes(letter.data).copy())
        stream.send(self._process, (copy, arrived), len(copy.envelope) + copy.data.nbytes)

    def resume(self) -> None:
        for sender in self._office.letters[self._me]:
            self.collect_soon(sender)

    def moved(self, rank: int) -> int:
        letters = self._office.letters
        inward = [stream for sender, stream in letters[self._me].items() if sender.rank == rank]
        outward = [to[self._me] for m, to in letters.items() if m.rank == rank and self._me in to]
        return sum(stream.moved() for stream in inward + outward)

    def forget(self, member: Member) -> None:
        self._forgotten.add(member)

    def close(self) -> None:
        self._office.couriers.pop(self._me, None)

    def collect_soon(self, sender: Member) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._collect, sender, context=self._context)

    def _collect(self, sender: Member) -> None:
        office = self._office
        if sender in self._forgotten or self._me not in office.couriers:
            return
        try:
            confirmations = office.confirmations[self._me].get(sender)
            while confirmations is not None and confirmations.arrived:
                confirmations.arrived.popleft()()
            letters = office.letters[self._me].get(sender)
            while letters is not None and letters.arrived and self._mailroom.has_room(sender):
                letter, confirm = letters.arrived.popleft()
                back = office.stream(office.confirmations[sender], self._me, sender)
                back.send(self._process, confirm, 1)
                self._mailroom.deliver(sender, letter)
        except Exception as error:
            self._mailroom.fail(error)
