"""What a node writes of itself and of its ranks, as text and as JSON."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field

from actorcomm.protocol.messages import Member

STDOUT, STDERR = 1, 2

LogFormat = Literal["text", "json"]
Line = tuple[bytes, bytes]  # its text, and what ended it


class Lines(Struct, frozen=True):
    """Some that were printed together, or all of one log record."""

    member: Member | None  # or else they are the node's
    fd: int
    lines: Sequence[Line]
    level: str | None = None
    logger: str | None = None
    time: float = field(default_factory=time.time)

    @property
    def prefix(self) -> bytes:
        return b"[node] " if self.member is None else b"[%d] " % self.member.rank

    def as_text(self, timed: bool = False) -> bytes:
        prefix = f"{self._moment} ".encode() + self.prefix if timed else self.prefix
        return b"".join(prefix + line + b"\n" for line, _ in self.lines)

    def as_json(self, node: str) -> bytes:
        """It is ASCII, so that no reader takes anything in a text for the end of a line."""
        fields: dict[str, object] = {"time": self._moment, "node": node}
        if self.member is not None:
            fields |= {"rank": self.member.rank, "incarnation": self.member.incarnation}
        fields["stream"] = "stdout" if self.fd == STDOUT else "stderr"
        texts = [line.decode(errors="backslashreplace") for line, _ in self.lines]
        if self.level is not None:
            fields |= {"level": self.level, "logger": self.logger}
            texts = ["\n".join(texts)]
        return "".join(json.dumps(fields | {"text": text}) + "\n" for text in texts).encode()

    @property
    def _moment(self) -> str:
        return datetime.fromtimestamp(self.time, UTC).isoformat(timespec="milliseconds")


def split(text: str) -> list[Line]:
    return [(line, b"\n") for line in text.encode(errors="replace").split(b"\n")]
