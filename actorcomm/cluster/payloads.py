"""What goes from an actor to another node: messages, and the reasons for exits."""

import importlib
import traceback
from typing import TYPE_CHECKING

from actorcomm.actors import Reason
from actorcomm.errors import RemoteError
from actorcomm.protocol.records import Cause

MAX_PAYLOAD_BYTES = 256 << 20
MAX_TEXT_LENGTH = 16_384  # of a reason or a traceback

if TYPE_CHECKING:
    from actorcomm.cluster.packing import decode as decode
    from actorcomm.cluster.packing import encode as encode
    from actorcomm.cluster.packing import new_buffer as new_buffer
else:
    # They need numpy, which most nodes never do, and every job waits for its node to start.
    def __getattr__(name: str) -> object:
        if name not in ("decode", "encode", "new_buffer"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module("actorcomm.cluster.packing"), name)
        return globals()[name]


def cause_of(reason: Reason) -> Cause:
    if isinstance(reason, str):
        return clip(reason)
    if isinstance(reason, RemoteError):
        return clip(reason.type_name), clip(reason.text), clip(reason.traceback)
    told = traceback.TracebackException.from_exception(reason)  # It survives a broken __str__.
    return clip(type(reason).__name__), clip(str(told)), clip("".join(told.format()))


def reason_of(cause: Cause) -> Reason:
    return cause if isinstance(cause, str) else RemoteError(*cause)


def clip(text: str) -> str:
    half = MAX_TEXT_LENGTH // 2 - 3
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]} ... {text[-half:]}"
