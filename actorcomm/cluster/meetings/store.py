"""A meeting in one of torch's stores, which may hold the keys of earlier meetings.

Neither torchrun's restart count nor a count of our own is the same on all ranks. So rank 0 opens
each round under a random name, and a rank enters only a round that has no verdict yet.
"""

import contextlib
import secrets
import time
from typing import Protocol

from actorcomm.cluster.meetings.base import (
    LATECOMERS_S,
    Entry,
    Meeting,
    Roll,
    Verdict,
    decode,
    encode,
)
from actorcomm.errors import Disconnected

_NEWEST = "actorcomm/round"


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used. It raises RuntimeError."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...


class StoreMeeting(Meeting):
    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout, "to meet in torch's store")
        self._store = store
        self._round = ""  # the last that this rank has opened or entered
        self._entries = 0  # that it has read there, as the hub
        while (inner := getattr(store, "underlying_store", None)) is not None:
            store = inner
        if isinstance(host := getattr(store, "host", None), str):
            self.hub_hosts = [host]

    def all_gather(self, value: bytes) -> list[bytes]:
        try:
            return super().all_gather(value)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise Disconnected(
                f"torch's store failed while the ranks were meeting ({cause}); see whether the "
                "process that holds it, which is rank 0 or torchrun, has ended"
            ) from error

    def close(self) -> None:
        """The store may end with rank 0, which therefore lets the others read its last word."""
        deadline = time.monotonic() + LATECOMERS_S
        with contextlib.suppress(RuntimeError):
            for pause in self._pauses() if self._entries else ():
                is_read = self._store.add(f"{self._round}/read", 0) >= self._entries
                if is_read or time.monotonic() > deadline:
                    return
                time.sleep(pause)

    def _preside(self) -> bool:
        self._round, self._entries = f"actorcomm/{secrets.token_hex(8)}", 0
        self._store.set(_NEWEST, self._round.encode())
        return True

    def _collect(self, roll: Roll, pause: float) -> None:
        while not roll.is_closed and (entry := self._peek(f"{self._round}/{self._entries + 1}")):
            self._entries += 1
            roll.add(decode(entry, Entry))
        if roll.is_closed:
            return
        if (newest := self._newest()) != self._round:  # The other one must hear of it too.
            roll.add(own := self._entry(b""))
            self._enter(newest, own)
        time.sleep(pause)

    def _announce(self, verdict: Verdict) -> None:
        self._store.set(f"{self._round}/verdict", encode(verdict))

    def _attend(self, value: bytes) -> Verdict:
        is_entered = False
        for pause in self._pauses():
            newest = self._newest()  # First, since the next round may follow a verdict at once.
            if is_entered and (verdict := self._peek(f"{self._round}/verdict")):
                self._store.add(f"{self._round}/read", 1)
                return decode(verdict, Verdict)
            if newest != self._round:
                self._round = newest
                is_entered = not self._store.check([f"{newest}/verdict"])
                if is_entered:
                    self._enter(newest, self._entry(value))
            if self._time_left < (-LATECOMERS_S if is_entered else 0):
                break
            if not is_entered:
                self._remind(None)
            time.sleep(pause)
        return self._without_hub()

    def _enter(self, name: str, entry: Entry) -> None:
        self._store.set(f"{name}/{self._store.add(f'{name}/entries', 1)}", encode(entry))

    def _newest(self) -> str:
        return self._peek(_NEWEST).decode(errors="replace")

    def _peek(self, key: str) -> bytes:
        return self._store.get(key) if self._store.check([key]) else b""
