"""One body of code for both `for` and `async for`.

A script is a generator that yields items for the user, and operations that it must wait for. When
it resumes after an operation, `wait()` returns at once.
"""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from actorcomm.comm.operation import Operation

Item = TypeVar("Item")
T = TypeVar("T")

Waits = Generator[Operation[Any], None, T]


def outcome(operation: Operation[T]) -> Waits[T]:
    operation._seen = True
    yield operation
    return operation.wait()


class Script(Generic[Item]):
    """Steps, rounds or batches, for `for` or `async for`. After a `break`, a cancellation or
    Ctrl-C, iterating again goes on where it stopped.

    `check` runs before each resumption. It is outside the script, which an exception would end.
    """

    def __init__(self, script: Iterator[Item | Operation[Any]], check: Callable[[], None]) -> None:
        self._script, self._check = script, check

    def __iter__(self) -> Iterator[Item]:
        return self

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    def __next__(self) -> Item:
        self._check()
        while isinstance(item := next(self._script), Operation):
            item._block()
        return item

    async def __anext__(self) -> Item:
        self._check()
        for item in self._script:
            if not isinstance(item, Operation):
                return item
            await item._until_done()
        raise StopAsyncIteration


def block_on(script: Waits[T]) -> T:
    """Run one that yields no items."""
    while True:
        try:
            operation = next(script)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        operation._block()
