"""Takes a replica's offers to etcd, and brings back the answers."""

import asyncio
from collections.abc import Callable

from actorcomm.cluster.etcd.register import Register
from actorcomm.errors import ActorcommError
from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.epochs import Epoch

REMOVAL_TIMEOUT_S = 5.0

Answer = Callable[[Offer, Epoch | None], None]


class Arbiter:
    """One offer is under way at a time, and only the newest waits. The replica repeats them."""

    def __init__(self, register: Register, job: str, say: Callable[[str], None]) -> None:
        self._register, self._job, self._say = register, job, say
        self.trouble: str | None = None  # why etcd decides nothing just now
        self._is_empty = False
        self._waiting: Offer | None = None
        self._task: asyncio.Task[None] | None = None

    def offer(self, offer: Offer, answer: Answer) -> None:
        if self._waiting is None or not self._waiting.restores:  # That one comes only once.
            self._waiting = offer
        if self._task is None:
            self._task = asyncio.create_task(self._work(answer))

    async def close(self, removes: bool) -> None:
        """Whoever `removes` the record must know that the job has ended."""
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])
        if removes:
            try:
                await asyncio.wait_for(self._register.remove(self._job), REMOVAL_TIMEOUT_S)
            except (ActorcommError, TimeoutError):
                self._say(f"could not delete {self._register.url.key} in etcd; the next job will")

    async def _work(self, answer: Answer) -> None:
        while (offer := self._waiting) is not None:
            self._waiting = None
            try:
                standing = await self._register.arbitrate(self._job, offer)
            except ActorcommError as error:
                self._note(str(error), is_empty=False)
            else:
                lost = "etcd has lost the job's record, which only all nodes together can restore"
                self._note(lost if standing is None else None, is_empty=standing is None)
                answer(offer, standing)
        self._task = None

    def _note(self, trouble: str | None, is_empty: bool) -> None:
        if trouble is None and self.trouble is not None:
            self._say("etcd has the job's record again")
        elif trouble is not None and (self.trouble is None or is_empty != self._is_empty):
            self._say(f"for now, the job could not drop a lost node: {trouble}")
        self.trouble, self._is_empty = trouble, is_empty
