"""Which of an epoch's other nodes seem to be lost."""

from collections.abc import Iterable


class Watch:
    """Time is what `tick` is given, so none passes while this host is suspended."""

    def __init__(self, timeout: float, gone: Iterable[int] = ()) -> None:
        self.timeout = timeout
        self.gone = set(gone)  # Their gates are closed, which says so sooner than silence.
        self.has_erred = False  # One of them was alive, so a firewall may be what refuses.
        self._silence: dict[int, float] = {}  # since it was expected, if that is later
        self._since_answer: dict[int, float] = {}

    def tick(self, seconds: float, expected: Iterable[int]) -> None:
        self._silence = {node: self._silence.get(node, 0.0) + seconds for node in expected}
        self._since_answer = {node: since + seconds for node, since in self._since_answer.items()}

    def hear(self, node: int) -> None:
        self._silence[node] = self._since_answer[node] = 0.0

    def find_alive(self, node: int) -> None:
        self.has_erred |= node in self.gone
        self.gone.discard(node)

    def is_in_touch(self, node: int) -> bool:
        """Both ways have worked lately. Being unsuspected shows no such thing."""
        return node in self._since_answer and self._since_answer[node] < self.timeout / 2

    def suspects(self, node: int) -> bool:
        return node in self.gone or self._silence.get(node, 0.0) >= self.timeout
