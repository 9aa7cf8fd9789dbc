"""Counts what one node has sent to each actor of another, and that is not yet done with.

The sender keeps within the limits, and the receiver holds it to them with a window of its own.
A message that begins within a limit may end beyond it, so none is too large to go.
"""

# Waiting senders stop here, which keeps memory flat.
COMFORT_MESSAGES = 1024
COMFORT_BYTES = 16 << 20
ACTOR_MESSAGES = 100_000
ACTOR_BYTES = 256 << 20
# More than one actor's share, so that a slow one leaves room for the others.
TOTAL_MESSAGES = 400_000
TOTAL_BYTES = 1 << 30

_NOTHING = (0, 0)


class Window:
    __slots__ = ("_by_path", "count", "nbytes")

    def __init__(self) -> None:
        self._by_path: dict[str, tuple[int, int]] = {}
        self.count = self.nbytes = 0

    @property
    def is_exhausted(self) -> bool:
        return self.count >= TOTAL_MESSAGES or self.nbytes >= TOTAL_BYTES

    def has_room(self, path: str, more: int = 0, more_bytes: int = 0) -> bool:
        """For another message, after `more` that are not counted here yet."""
        count, nbytes = self._by_path.get(path, _NOTHING)
        return (
            count + more < ACTOR_MESSAGES
            and nbytes + more_bytes < ACTOR_BYTES
            and self.count + more < TOTAL_MESSAGES
            and self.nbytes + more_bytes < TOTAL_BYTES
        )

    def is_comfortable(self, path: str) -> bool:
        count, nbytes = self._by_path.get(path, _NOTHING)
        return count < COMFORT_MESSAGES and nbytes < COMFORT_BYTES and not self.is_exhausted

    def add(self, path: str, size: int) -> None:
        count, nbytes = self._by_path.get(path, _NOTHING)
        self._by_path[path] = count + 1, nbytes + size
        self.count += 1
        self.nbytes += size

    def remove(self, path: str, fewer: int, size: int) -> None:
        count, nbytes = self._by_path.pop(path, _NOTHING)
        if not (0 < fewer <= count and 0 <= size <= nbytes):
            raise ValueError("it confirmed messages that were never sent")
        if fewer < count:
            self._by_path[path] = count - fewer, nbytes - size
        self.count -= fewer
        self.nbytes -= size
