"""What each codec has done on this rank."""

import math
from dataclasses import dataclass, fields

MAX_CODECS = 256  # Past this, the one that was used longest ago is forgotten.


@dataclass(frozen=True, slots=True)
class CodecStats:
    """Sums over the calls that have committed. Errors leave out those that overflowed."""

    calls: int = 0
    bytes_before: int = 0  # of the tensors
    bytes_after: int = 0  # of their encodings, with indices and scales
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    squared_norm: float = 0.0  # of what this rank had to send, with its residuals
    squared_error: float = 0.0  # of what it left out

    @property
    def ratio(self) -> float | None:
        return self.bytes_before / self.bytes_after if self.bytes_after else None

    @property
    def relative_error(self) -> float | None:
        is_known = 0 < self.squared_norm < math.inf
        return math.sqrt(self.squared_error / self.squared_norm) if is_known else None

    def __add__(self, other: "CodecStats") -> "CodecStats":
        return CodecStats(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


class Ledger:
    """One thread writes it, by replacing `by_codec`. So any may read that."""

    def __init__(self) -> None:
        self.by_codec: dict[str, CodecStats] = {}

    def add(self, codec: str, stats: CodecStats) -> None:
        others = dict(self.by_codec)
        total = others.pop(codec, CodecStats()) + stats
        self.by_codec = dict([*others.items(), (codec, total)][-MAX_CODECS:])
