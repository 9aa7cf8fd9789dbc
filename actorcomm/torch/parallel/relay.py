"""One stage's messages to and from the others, during one pass."""

import contextlib
from collections import deque
from typing import Any, Self

from actorcomm.comm.operation import Operation
from actorcomm.errors import ActorcommError, Mismatch
from actorcomm.torch.parallel.mesh import Mesh
from actorcomm.torch.parallel.peers import Peers


class Void(Exception):
    """Ends a pass that a trainer will take again."""


class Relay:
    """Sends do not block, so two that face each other cannot wait for each other."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._axis = mesh, mesh.pipeline
        self._sends: deque[Operation[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        for send in self._sends:
            send._seen = True
        if isinstance(error, Exception):  # Ctrl-C should not have to wait.
            for send in self._sends:
                with contextlib.suppress(ActorcommError):
                    self._axis._finish(send, _nothing)

    def agree(self, call: str) -> None:
        """Stages that differ would wait for each other's messages for ever."""
        calls = self.gather(call)
        if len(set(calls)) > 1:
            sides = "; ".join(f"stage {stage} has {each}" for stage, each in enumerate(calls))
            raise Mismatch(f"all stages must make the same call with the same batch: {sides}")

    def send(self, value: Any, stage: int, tag: str) -> None:
        self._sends.append(self._axis.group.send(value, self._axis.ranks[stage], tag))
        while self._sends and self._sends[0].done():  # It keeps its tensors alive.
            self._finish(self._sends.popleft())

    def receive(self, stage: int, tag: str) -> Any:
        return self._finish(self._axis.group.recv(self._axis.ranks[stage], tag))

    def gather(self, value: Any) -> list[Any]:
        """Each stage's value, once all that this one has sent has arrived."""
        while self._sends:
            self._finish(self._sends.popleft())
        values = [value]
        if self._axis.size > 1:
            values = Peers(self._axis).run(lambda group: group.all_gather_list(value), list)
        self._check()
        return values

    def _finish(self, operation: Operation[Any]) -> Any:
        value = self._axis._finish(operation, _nothing)
        self._check()
        return value

    def _check(self) -> None:
        if self._mesh._is_guarded and self._mesh._is_void:
            raise Void


def _nothing() -> None:
    return None
