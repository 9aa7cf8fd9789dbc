"""How a node finds the leader of its job, from the addresses that `--join` lists."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

import zmq

from actorcomm.cluster import wire
from actorcomm.cluster.addresses import is_loopback, is_wildcard, look_up
from actorcomm.cluster.gate import NO_JOB
from actorcomm.cluster.line import DialedLine, Line, Rejected
from actorcomm.cluster.secret import WRONG_SECRET, Keys
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.joining import (
    Address,
    Answer,
    Inquiry,
    Invitation,
    Redirect,
    Refusal,
    Searching,
)
from actorcomm.protocol.messages import PROTOCOL_VERSION

FIRST_NOTICE_S = 1.0
ANSWER_TIMEOUT_S = 10.0
SHORTEST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 1.0


@contextlib.contextmanager
def calling(keys: Keys, peer: Address) -> Iterator[Line]:
    context: wire.Context = zmq.Context()
    with context, contextlib.closing(DialedLine(context, keys, peer, ANSWER_TIMEOUT_S)) as line:
        yield line


async def inquire(line: Line) -> Answer:
    """Raises `Disconnected`, which is `Rejected` for a wrong secret, or `TimeoutError`."""
    line.send(wire.encode(Inquiry(PROTOCOL_VERSION)))
    async with asyncio.timeout(ANSWER_TIMEOUT_S):
        answer: Answer = await line.receive_or_refusal(Answer)
    return answer


class Search:
    """Calls the addresses in turn, again and again. `own_answer` is what this node's gate says.

    Even a node that `founds` the job asks the others first, in case they have one already.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        keys: Keys,
        own_answer: Searching | None,
        say: Callable[[str], None],
        founds: bool = False,
    ) -> None:
        self._addresses, self._keys, self._own_answer, self._say = addresses, keys, own_answer, say
        self._troubles = dict.fromkeys(addresses, "it did not answer")
        self._said: set[str] = set()
        self._jobless: set[Address] = set()
        self._founds = founds
        self._is_alive = False  # A node has named a leader, perhaps one that is being replaced.

    async def find(self, timeout: float) -> tuple[Address, Invitation] | None:
        """The node that leads the job, or None if there is none and the first address is ours."""
        whom = " or ".join(map(str, self._addresses))
        notice = f"waiting up to {timeout:g} s for a node that has --listen at {whom}"
        reminder = asyncio.get_running_loop().call_later(FIRST_NOTICE_S, self._say, notice)
        try:
            async with asyncio.timeout(timeout):
                return await self._keep_calling()
        except TimeoutError:
            troubles = "".join(f"{address}: {why}. " for address, why in self._troubles.items())
            raise Disconnected(
                f"found no job in {timeout:g} s. {troubles}Start the first node with --listen, "
                "check the address and any firewall, or raise --join-timeout."
            ) from None
        finally:
            reminder.cancel()

    async def _keep_calling(self) -> tuple[Address, Invitation] | None:
        pause = SHORTEST_PAUSE_S
        while (found := await self._call_each()) is None and (self._is_alive or not self._founds):
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE_S)
        return found

    async def _call_each(self) -> tuple[Address, Invitation] | None:
        self._is_alive = False
        for address in self._addresses:
            for ip in await self._look_up(address):
                found = await self._ask(address, Address(ip, address.port))
                if isinstance(found, Address):
                    self._is_alive = True
                    found = await self._ask(address, found, is_redirected=True)
                if isinstance(found, Searching):
                    self._founds |= found == self._own_answer and address == self._addresses[0]
                elif found is not None and not isinstance(found, Address):
                    return found
        return None

    async def _ask(
        self, listed: Address, peer: Address, is_redirected: bool = False
    ) -> tuple[Address, Invitation] | Address | Searching | None:
        """The leader, or where to ask next, or a node that knows no more than this one."""
        via = f"it names {peer} as the leader, but " if is_redirected else ""
        try:
            with calling(self._keys, peer) as line:
                answer = await inquire(line)
        except Rejected:
            self._note(listed, via + WRONG_SECRET, aloud=True)
            return None
        except (Disconnected, TimeoutError) as error:
            self._note(listed, via + (str(error) or "it did not answer"), aloud=is_redirected)
            return None
        match answer:
            case Invitation():
                return peer, answer
            case Redirect(leader):
                # A node that reaches the leader through loopback is on the same host.
                is_here = is_loopback(leader.host) or is_wildcard(leader.host)
                return leader._replace(host=peer.host) if is_here else leader
            case Refusal(NO_JOB.reason) if self._founds or {*self._addresses} - self._jobless - {
                listed
            }:
                self._jobless.add(listed)  # It may be listed for its actors.
                self._note(listed, NO_JOB.reason, aloud=False)
                return None
            case Refusal(reason):
                raise InvalidArgument(f"the node at {peer} refused this one: {reason}")
            case Searching():
                self._note(listed, "that node has not found the job either", aloud=False)
                return answer

    async def _look_up(self, address: Address) -> list[str]:
        try:
            return await look_up(address.host)
        except OSError as error:
            self._note(address, f"its name is not known ({error.strerror})", aloud=True)
            return []

    def _note(self, address: Address, trouble: str, aloud: bool) -> None:
        notice = f"still trying {address}: {trouble}"
        if aloud and notice not in self._said:
            self._said.add(notice)
            self._say(notice)
        # Of a name's several addresses, the one that got furthest says the most.
        if WRONG_SECRET not in self._troubles[address]:
            self._troubles[address] = trouble
