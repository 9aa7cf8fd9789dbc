"""What a rank has measured."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.gpu import Transfers
from actorcomm.compression.stats import CodecStats

_WAYS = ("to_host", "to_device")


@dataclass(frozen=True, slots=True)
class Stats:
    """Copies between this process's GPU and the host, and what each codec has done, by its name."""

    to_host: Transfers
    to_device: Transfers
    codecs: dict[str, CodecStats]
    bytes_paged_in: int = 0  # of offloaded state, since this process began
    bytes_paged_out: int = 0


def read_stats(earlier: Stats | None, codecs: Mapping[str, CodecStats]) -> Stats:
    """`earlier` is from a checkpoint, whose codecs are in `codecs` already."""
    gpu = this_rank.gpu
    ways = [Transfers(), Transfers()] if gpu is None else [gpu.to_host, gpu.to_device]
    if earlier is not None:
        ways = [_sum(ways[0], earlier.to_host), _sum(ways[1], earlier.to_device)]
    return Stats(ways[0], ways[1], dict(codecs))


def to_plain(stats: Stats) -> dict[str, Any]:
    ways = {way: getattr(stats, way)._asdict() for way in _WAYS}
    return ways | {"codecs": {name: asdict(each) for name, each in stats.codecs.items()}}


def from_plain(plain: dict[str, Any]) -> Stats:
    """Without what a later release may have added."""
    to_host, to_device = (
        Transfers(*map(plain[way].__getitem__, Transfers._fields)) for way in _WAYS
    )
    codecs = {
        name: CodecStats(*(saved[field.name] for field in fields(CodecStats)))
        for name, saved in plain.get("codecs", {}).items()
    }
    return Stats(to_host, to_device, codecs)


def _sum(a: Transfers, b: Transfers) -> Transfers:
    return Transfers(a.copies + b.copies, a.bytes + b.bytes, a.seconds + b.seconds)
