"""The fields of an operation."""

from typing import Any


class Handle:
    __slots__ = (
        *("_error", "_name", "_seen", "_value", "_wakers"),
        *("algorithm", "bytes_sent", "contributors"),
    )

    def __init__(self: Any, name: str, /, *result: object) -> None:
        self._name, self._value, self._error, self._wakers = name, None, None, None
        if result:
            self._value, self.contributors, self.bytes_sent, self.algorithm = result
        else:
            self._begin()
        self._seen = False

    def __del__(self: Any) -> None:
        if not getattr(self, "_seen", True):  # Ctrl-C can cut __init__ short.
            self._on_forgotten()
