"""The sums that go into a checkpoint, and on from there."""

from msgspec import Struct

from actorcomm.arrays.devices import this_rank
from actorcomm.compression.stats import Ledger
from actorcomm.telemetry.counts import CodecStats, Traffic, Transfers, add_up
from actorcomm.telemetry.meter import Meter


class Counters(Struct, frozen=True):
    """Later releases must go on reading it."""

    operations: dict[str, Traffic] = {}
    algorithms: dict[str, Traffic] = {}
    codecs: dict[str, CodecStats] = {}
    to_host: Transfers = Transfers()
    to_device: Transfers = Transfers()


def read_counters(earlier: Counters, ledger: Ledger, meter: Meter) -> Counters:
    """`earlier` is from a checkpoint, whose codecs are in the ledger already."""
    gpu, (operations, algorithms) = this_rank.gpu, meter.traffic()
    return Counters(
        add_up([*earlier.operations.items(), *operations.items()]),
        add_up([*earlier.algorithms.items(), *algorithms.items()]),
        dict(ledger.by_codec),
        earlier.to_host if gpu is None else earlier.to_host + gpu.to_host,
        earlier.to_device if gpu is None else earlier.to_device + gpu.to_device,
    )
