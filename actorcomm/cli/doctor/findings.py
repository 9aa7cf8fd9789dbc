"""What a check reports."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

MAX_CHARACTERS = 1000

Level = Literal["ok", "note", "problem"]


class Finding(Struct, frozen=True):
    level: Level
    topic: str
    text: str
    remedy: str | None = None
    facts: dict[str, Any] = {}  # the figures in the text, for programs and for later checks

    def __str__(self) -> str:
        remedy = f" -> {_as_text(self.remedy)}" if self.remedy else ""
        return f"{self.level:<8}{self.topic:<14}{_as_text(self.text)}{remedy}"


def fact(findings: Iterable[Finding], name: str, default: Any) -> Any:
    return next((each.facts[name] for each in findings if name in each.facts), default)


def _as_text(text: str) -> str:
    """One line, in which nothing that a peer or a driver wrote can steer the terminal."""
    line = " ".join(text.split())
    if len(line) > MAX_CHARACTERS:
        line = line[:MAX_CHARACTERS] + "..."
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
