"""The loop only logs a callback's exception, and whoever awaits the answer would wait for good."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Spawn = Callable[[Coroutine[Any, Any, object]], asyncio.Task[object]]  # an actor's


def fused(callback: Callable[P, T], spawn: Spawn) -> Callable[P, T | None]:
    """The same callback, but its exception crashes the actor."""

    def call(*arguments: P.args, **options: P.kwargs) -> T | None:
        try:
            return callback(*arguments, **options)
        except Exception as error:
            spawn(_raise(error))
            return None

    return call


async def _raise(error: Exception) -> None:
    raise error
