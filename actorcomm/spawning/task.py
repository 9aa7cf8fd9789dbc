"""The function on its way from the caller to a rank."""

import mmap
import sys
from collections.abc import Callable
from typing import Any

from actorcomm.errors import InvalidArgument, describe_reason
from actorcomm.spawning.pickling import dump_task, load_task
from actorcomm.spawning.program import ConnectOptions, as_program

_is_unpacking = False


def pack(fn: Callable[..., Any], options: ConnectOptions, caller: str) -> bytes:
    if _is_unpacking:
        raise InvalidArgument(
            f"a module that fn needs calls {caller}() when it is imported, so each rank would "
            "start a job of its own; move that call into a function, or into the main script"
        )
    as_program(fn, options, caller)  # A mistake is raised here once, and not by every rank.
    try:
        return dump_task((fn, dict(options), caller, sys.argv))
    except Exception as error:
        raise InvalidArgument(
            f"fn cannot be sent to the ranks ({describe_reason(error)}); make that object inside "
            "fn, and not in a variable that fn uses"
        ) from error


def unpack(descriptor: int) -> Callable[[], Any]:
    global _is_unpacking
    _is_unpacking = True
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as task:
        fn, options, caller, sys.argv = load_task(task)
    _is_unpacking = False
    return as_program(fn, options, caller)
