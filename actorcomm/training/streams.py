"""Keeps a trainer's work on the GPU in order with the user's. Without a GPU it does nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.gpu import Gpu


@contextlib.contextmanager
def alone_on_the_gpu() -> Iterator[None]:
    """CuPy's stream and torch's each wait for the other."""
    for event in this_rank.mark_callers():
        event.synchronize()
    yield
    for event in this_rank.mark_callers():
        event.synchronize()


class WriteOrder:
    """On the GPU, each write comes after the last and before the workers', on whichever stream."""

    def __init__(self, on_gpu: bool) -> None:
        self._gpu = this_rank.require() if on_gpu else None
        self._written: Any = None  # an event

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._gpu is None else self._in_order(self._gpu)

    @contextlib.contextmanager
    def _in_order(self, gpu: Gpu) -> Iterator[None]:
        with gpu.current():
            stream = gpu.cupy.cuda.get_current_stream()
            if self._written is not None:
                stream.wait_event(self._written)
            yield
            self._written = gpu.mark(stream)
            gpu.stream.wait_event(self._written)


def hold(borrowed: Mapping[str, Array]) -> None:
    """Another library would reuse the memory of what was added, on a stream of its own."""
    if any(map(sides.on_gpu, borrowed.values())):
        this_rank.require().release_cooled()
        this_rank.require().hold(borrowed)
