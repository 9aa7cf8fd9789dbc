"""Which of an epoch's other nodes seem to be lost."""

from collections.abc import Iterable


class Watch:
    """Time is what `tick` is given, so none passes while this host is suspended."""

    def __init__(self, timeout: float, gone: Iterable[int] = ()) -> None:
        self.timeout = timeout
        self.gone = set(gone)  # Their gates are closed, which says so sooner than silence.
        self._silence: dict[int, float] = {}

    def tick(self, seconds: float, expected: Iterable[int]) -> None:
        self._silence = {node: self._silence.get(node, 0.0) + seconds for node in expected}

    def hear(self, node: int) -> None:
        self._silence[node] = 0.0

    def suspects(self, node: int) -> bool:
        return node in self.gone or self._silence.get(node, 0.0) >= self.timeout
