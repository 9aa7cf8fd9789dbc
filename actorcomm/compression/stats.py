"""What each codec has done on this rank."""

from actorcomm.telemetry.counts import CodecStats

MAX_CODECS = 256  # Past this, the one that was used longest ago is forgotten.


class Ledger:
    """One thread writes it, by replacing `by_codec`. So any may read that."""

    def __init__(self) -> None:
        self.by_codec: dict[str, CodecStats] = {}

    def add(self, codec: str, stats: CodecStats) -> None:
        others = dict(self.by_codec)
        total = others.pop(codec, CodecStats()) + stats
        self.by_codec = dict([*others.items(), (codec, total)][-MAX_CODECS:])
