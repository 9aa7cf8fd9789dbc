"""Codecs, which make an all-reduce send less."""

from typing import TYPE_CHECKING

from actorcomm import _lazy

if TYPE_CHECKING:
    from actorcomm.compression.adaptive import Adaptive
    from actorcomm.compression.codec import Codec
    from actorcomm.compression.encoder import Encoder
    from actorcomm.compression.halves import BF16, FP16
    from actorcomm.compression.powersgd import PowerSGD
    from actorcomm.compression.quantize import OneBit, Quantize
    from actorcomm.compression.randomk import RandomK
    from actorcomm.compression.sparse import Threshold, TopK
    from actorcomm.telemetry.counts import CodecStats
else:
    # Every rank runs the compressor, but few use a codec.
    _HOMES = {
        "Adaptive": "compression.adaptive",
        "BF16": "compression.halves",
        "Codec": "compression.codec",
        "CodecStats": "telemetry.counts",
        "Encoder": "compression.encoder",
        "FP16": "compression.halves",
        "OneBit": "compression.quantize",
        "PowerSGD": "compression.powersgd",
        "Quantize": "compression.quantize",
        "RandomK": "compression.randomk",
        "Threshold": "compression.sparse",
        "TopK": "compression.sparse",
    }
    __getattr__, __dir__ = _lazy.offer(__name__, _HOMES)

__all__ = [
    "BF16",
    "FP16",
    "Adaptive",
    "Codec",
    "CodecStats",
    "Encoder",
    "OneBit",
    "PowerSGD",
    "Quantize",
    "RandomK",
    "Threshold",
    "TopK",
]
