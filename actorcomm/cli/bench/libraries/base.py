"""What the benchmark needs of a library."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.collectives import ROOT, Seat
from actorcomm.cli.bench.work import Work

Call = Callable[[], Any]
Loop = Callable[[int], Any]  # makes so many calls, and returns the last one's result


class Setting(NamedTuple):
    ranks: int
    transport: str
    interface: str
    gpus: int  # 0 for arrays on the host
    address: str  # the benchmark's, in a folder that all ranks share


class Rivalry(NamedTuple):
    """Asks for one of our algorithms, and counts the calls by the one that ran."""

    algorithm: str
    ran: Counter[str]


class Library(NamedTuple):
    name: str
    rank: int
    barrier: Call
    loop: Callable[[Work, Rivalry | None], Loop]


def loop_into(result: Array, call: Call) -> Loop:
    """For a blocking call that writes to `result`."""

    def loop(times: int) -> Array:
        for _ in range(times):
            call()
        return result

    return loop


def ping_pong(seat: Seat, send: Callable[[int], Any], receive: Callable[[int], Any]) -> Call:
    """The call returns what `receive` does."""
    if (partner := seat.partner) is None:
        return lambda: None

    def ping() -> Any:
        send(partner)
        return receive(partner)

    def pong() -> Any:
        received = receive(partner)
        send(partner)
        return received

    return ping if seat.rank == ROOT else pong
