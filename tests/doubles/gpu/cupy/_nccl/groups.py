"""A thread's open group. Its kernels are queued only at the outermost end."""

import threading

from cupy import _machine
from cupy._nccl.clique import refuse_event_loop
from cupy._nccl.errors import misuse

_thread = threading.local()


class _Group:
    def __init__(self):
        self.depth, self.batches = 0, {}

    def __del__(self, record=_machine.record_misuse):
        if self.depth:
            record("unbalanced groups: a thread ended inside a group")


def _group():
    if not hasattr(_thread, "group"):
        _thread.group = _Group()
    return _thread.group


def start():
    refuse_event_loop("groupStart")
    _group().depth += 1


def add(clique, kernel, queue):
    if not (group := _group()).depth:
        clique.launch([kernel], [queue])
        return
    if clique not in group.batches:
        clique.occupy(kernel.call.name)  # until the group ends
    batch, queues = group.batches.setdefault(clique, ([], {}))
    batch.append(kernel)
    queues[queue] = None


def end():
    if not (group := _group()).depth:
        raise misuse("unbalanced groups: groupEnd has no groupStart")
    group.depth -= 1
    if not group.depth:
        batches, group.batches = group.batches, {}
        try:
            for clique, (batch, queues) in batches.items():
                clique.launch(batch, list(queues))
        finally:
            for clique in batches:
                clique.occupant.release()


def refuse_open(name):
    if _group().depth:
        raise misuse(f"unbalanced groups: {name} was called inside a group")
