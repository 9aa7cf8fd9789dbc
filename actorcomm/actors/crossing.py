"""A call or a send whose sender is on another loop than the reference."""

import asyncio
from collections.abc import Callable
from typing import Any

from actorcomm.actors.inbox import soon

Withdraw = Callable[[], bool]
"""Forgets a call. True if it was still in time to keep the message from being delivered."""

Begun = tuple[asyncio.Future[Any] | None, Withdraw | None]
"""What the sender has to wait for, if anything, and how it takes the message back."""


class Crossing:
    """Brings the outcome to the sender's future. Its methods run on the reference's loop."""

    __slots__ = ("_far", "_near", "_withdraw")

    def __init__(self, near: asyncio.Future[Any]) -> None:
        self._near = near
        self._far: asyncio.Future[Any] | None = None
        self._withdraw: Withdraw | None = None

    def start(self, begin: Callable[[], Begun]) -> Begun:
        try:
            self._far, self._withdraw = begin()
        except Exception as error:
            self._tell(None, error)
        else:
            self._tell(None, None) if self._far is None else self._far.add_done_callback(self._end)
        return self._far, self._withdraw

    def abandon(self) -> None:
        if self._far is not None and self._far.cancel() and self._withdraw is not None:
            self._withdraw()

    def _end(self, far: asyncio.Future[Any]) -> None:
        if not far.cancelled():
            error = far.exception()
            self._tell(far.result() if error is None else None, error)

    def _tell(self, result: Any, error: BaseException | None) -> None:
        soon(self._near.get_loop(), _settle, self._near, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if not future.done():
        future.set_result(result) if error is None else future.set_exception(error)
