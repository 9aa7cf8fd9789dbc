"""The process of a rank. It runs the function, and leaves its result or its exception."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Iterator
from typing import IO

import msgspec

from actorcomm.errors import Evicted, MembershipChanged, NoQuorum, StateLost, describe_reason
from actorcomm.spawning.papers import RAISED, RETURNED, Crash
from actorcomm.spawning.pickling import dump_result
from actorcomm.spawning.task import unpack


def main(*descriptors: str) -> int:
    task, outbox = map(int, descriptors)
    os.set_inheritable(task, False)
    os.set_inheritable(outbox, False)
    try:
        _leave_result(outbox, unpack(task)())
    except Exception as error:
        crash = _describe(error)
        with _leaving(outbox, RAISED) as file:
            file.write(msgspec.msgpack.encode(crash))
        print(crash.traceback, end="", file=sys.stderr)
        sys.last_value = error  # as for an uncaught one, so an open connect() is left as failed
        return 1
    return 0


def _leave_result(outbox: int, result: object) -> None:
    try:
        with _leaving(outbox, RETURNED) as file:
            dump_result(result, file)
    except Exception as error:
        error.add_note("What fn returned cannot be sent to the caller; return data that pickles.")
        raise


@contextlib.contextmanager
def _leaving(outbox: int, kind: bytes) -> Iterator[IO[bytes]]:
    os.ftruncate(outbox, 0)
    with open(outbox, "wb", closefd=False) as file:
        file.seek(len(kind))
        yield file
    os.pwrite(outbox, kind, 0)


def _describe(error: Exception) -> Crash:
    frame, ours = error.__traceback__, os.path.dirname(__file__) + os.sep
    while frame is not None and frame.tb_frame.f_code.co_filename.startswith(ours):
        frame = frame.tb_next
    trace = "".join(traceback.format_exception(error.with_traceback(frame)))
    try:
        dump_result(error, copy := io.BytesIO())
        pickled = copy.getvalue()
    except Exception:
        pickled = None
    is_aftermath = any(  # Our backend for torch.distributed raises from the engine's error.
        isinstance(each, MembershipChanged | StateLost | Evicted | NoQuorum)
        for each in (error, error.__cause__)
    )
    return Crash(_as_unicode(describe_reason(error)), _as_unicode(trace), pickled, is_aftermath)


def _as_unicode(text: str) -> str:
    """A file's name may hold surrogates, which msgpack refuses."""
    return text.encode(errors="backslashreplace").decode()
