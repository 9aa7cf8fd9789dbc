"""What a rank has measured."""

from dataclasses import dataclass

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.gpu import Transfers


@dataclass(frozen=True, slots=True)
class Stats:
    """Copies that actorcomm has made between this process's GPU and the host."""

    to_host: Transfers
    to_device: Transfers


def read_stats() -> Stats:
    if (gpu := this_rank.gpu) is None:
        return Stats(Transfers(), Transfers())
    return Stats(gpu.to_host, gpu.to_device)
