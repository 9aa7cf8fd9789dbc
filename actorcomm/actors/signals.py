"""The messages that the runtime itself puts in mailboxes. None is ever refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actorcomm.actors.ref import Ref
    from actorcomm.actors.ties import Monitor

Reason = str | BaseException
"""Why an actor ended: "normal", "shutdown", "killed", a text of its own, or an exception."""


@dataclass(frozen=True, slots=True)
class Exit:
    """A linked actor has ended. Only an actor with `trap_exits` gets it."""

    ref: Ref[Any]
    reason: Reason


@dataclass(frozen=True, slots=True)
class Down:
    """A monitored actor has ended, was not running ("noproc"), or is cut off ("noconnection")."""

    monitor: Monitor
    ref: Ref[Any]
    reason: Reason


@dataclass(frozen=True, slots=True)
class NodeUp:
    """A monitored node can be reached."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeDown:
    """A monitored node cannot be reached. Messages on their way may have been lost."""

    node: str
    reason: str


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A cast that its actor never handled."""

    to: str
    message: Any
    reason: Reason
