"""The user's function as the program of a rank."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypedDict

from actorcomm.actors import run
from actorcomm.errors import InvalidArgument
from actorcomm.protocol.messages import OnFailure
from actorcomm.rank.connect import connect


class ConnectOptions(TypedDict, total=False):
    """Those of `connect()`."""

    on_failure: OnFailure | None
    transport: str | None
    failure_timeout: float | None
    op_timeout: float | None
    device: str | int | None
    restore: str | os.PathLike[str] | None


def as_program(fn: Callable[..., Any], options: ConnectOptions, caller: str) -> Callable[[], Any]:
    """A blocking function without arguments, which connects first if `fn` takes `comm`."""
    if unknown := set(options) - set(known := inspect.signature(connect).parameters):
        raise InvalidArgument(
            f"{min(unknown)!r} is no option of {caller}(), nor one of connect()'s: "
            f"{', '.join(known)}. Bind fn's own arguments with functools.partial or a lambda."
        )
    connect(**options)  # It checks the values, and opens nothing.
    if not _takes_comm(fn):
        if options:
            raise InvalidArgument(f"fn takes no comm, so pass {min(options)} to its connect()")
        return lambda: _finished(fn())

    def program() -> Any:
        with connect(**options) as comm:
            return _finished(fn(comm))

    return program


def _takes_comm(fn: object) -> bool:
    if not callable(fn):
        raise InvalidArgument(f"fn must be a function, such as main and not main(); got {fn!r}")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise InvalidArgument("fn must return its result, and not yield")
    signature = inspect.signature(fn)
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
    for arguments in [("comm",), ()] if takes_any else [(), ("comm",)]:
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return bool(arguments)
    raise InvalidArgument(
        f"fn must take comm or nothing, but takes {signature}; bind the rest with functools.partial"
    )


def _finished(result: Any) -> Any:
    async def wait() -> Any:
        return await result

    if inspect.iscoroutine(result):
        return run(result)
    return run(wait()) if inspect.isawaitable(result) else result
