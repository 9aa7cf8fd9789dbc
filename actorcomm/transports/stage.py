"""A program that is ready to run, and the cache of the programs' code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from actorcomm.transports.base import Outcome

CACHE_BYTES = 16 << 20
ENTRY_BYTES = 512  # what an entry and its key take besides the code

Entry = TypeVar("Entry", bound=tuple[object, ...])


class Stage(NamedTuple):
    """A whole exchange, or a greeting that ends in a pause, or what follows a pause."""

    code: bytes
    regions: Sequence[object]  # from HEADER on
    conclude: Callable[[], Outcome] | None  # to be called after the commit; a greeting has none
    peers: frozenset[int] | None = None  # that it needs links to; None in shared memory alone


class ProgramCache(dict[Hashable, Entry], Generic[Entry]):
    """Its entries begin with their code. It starts afresh when it is full."""

    _nbytes = 0

    def keep(self, key: Hashable, code_bytes: int, entry: Entry) -> Entry:
        if self._nbytes > CACHE_BYTES:
            self.clear()
            self._nbytes = 0
        self._nbytes += code_bytes + ENTRY_BYTES
        self[key] = entry
        return entry
