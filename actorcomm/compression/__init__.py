"""Codecs, which make an all-reduce send less."""

from actorcomm.compression.adaptive import Adaptive
from actorcomm.compression.codec import Codec
from actorcomm.compression.encoder import Encoder
from actorcomm.compression.halves import BF16, FP16
from actorcomm.compression.powersgd import PowerSGD
from actorcomm.compression.quantize import OneBit, Quantize
from actorcomm.compression.randomk import RandomK
from actorcomm.compression.sparse import Threshold, TopK
from actorcomm.telemetry.counts import CodecStats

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
