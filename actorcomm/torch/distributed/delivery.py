"""Writing an operation's result to the caller's tensors, whether or not anybody waits for it."""

from collections.abc import Callable, Sequence
from typing import Any

from actorcomm.arrays.devices import this_rank
from actorcomm.comm.operation import Operation


def when_done(operation: Operation[Any], action: Callable[[], object]) -> None:
    """Call it once: in the thread that ends the operation, or in this one if it has ended."""
    due = [action]

    def act() -> None:
        try:
            claimed = due.pop()
        except IndexError:  # Both threads came.
            return
        claimed()

    if not operation._on_done(act):
        act()


def delivering(operation: Operation[Any], deliver: Callable[[Any], object]) -> Operation[Any]:
    """An operation that ends when the result has been delivered, before the group's next begins."""
    operation._seen = True
    delivery: Operation[Any] = Operation(operation._name)
    marks = () if this_rank.gpu is None else this_rank.gpu.mark_callers()

    def conclude() -> None:
        try:
            result = operation.wait()
            value = _after(marks, deliver, result) if marks else deliver(result)
        except Exception as error:
            delivery._finish(error=error)
        else:
            delivery._finish(value)

    when_done(operation, conclude)
    return delivery


def _after(marks: Sequence[Any], deliver: Callable[[Any], object], result: Any) -> object:
    """After the caller's kernels, and complete for whichever stream reads it."""
    gpu = this_rank.require()
    with gpu.on(gpu.stream):
        for mark in marks:
            gpu.stream.wait_event(mark)
        value = deliver(result)
        gpu.drain()
    return value
