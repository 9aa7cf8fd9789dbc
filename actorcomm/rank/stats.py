"""What a rank has measured."""

from dataclasses import dataclass

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.gpu import Transfers


@dataclass(frozen=True, slots=True)
class Stats:
    """Copies that actorcomm has made between this process's GPU and the host."""

    to_host: Transfers
    to_device: Transfers


def read_stats(earlier: Stats | None) -> Stats:
    """`earlier` is from a checkpoint."""
    gpu = this_rank.gpu
    own = Stats(Transfers(), Transfers()) if gpu is None else Stats(gpu.to_host, gpu.to_device)
    if earlier is None:
        return own
    return Stats(_sum(own.to_host, earlier.to_host), _sum(own.to_device, earlier.to_device))


def _sum(a: Transfers, b: Transfers) -> Transfers:
    return Transfers(a.copies + b.copies, a.bytes + b.bytes, a.seconds + b.seconds)
