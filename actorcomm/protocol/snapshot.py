"""The job's state as bytes, for a node that joins. Only the protocol's own classes are built."""

import collections
from typing import Any

import msgpack
import msgspec

from actorcomm.protocol import (
    chronicle,
    coordinator,
    events,
    failures,
    job,
    joining,
    journal,
    membership,
    messages,
    orders,
    stalls,
)

_STATES = chronicle, coordinator, failures, job, journal, membership, stalls
_CLASSES: dict[str, Any] = {
    name: kind
    for module in (*_STATES, events, joining, messages, orders)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and kind.__module__.startswith(f"{__package__}.")
} | {kind.__name__: kind for kind in (tuple, list, set, dict, collections.Counter)}
_SEEN = ""


def encode(settled: journal.Settled) -> bytes:
    numbers: dict[int, int] = {}

    def node_of(value: Any) -> Any:
        name = type(value).__name__
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, tuple):
            return [name, *map(node_of, value)]
        if isinstance(value, msgspec.Struct):
            return [name, *map(node_of, msgspec.structs.astuple(value))]
        if id(value) in numbers:  # What can change stays shared.
            return [_SEEN, numbers[id(value)]]
        numbers[id(value)] = len(numbers)
        if isinstance(value, list | set):
            return [name, *map(node_of, value)]
        items = (value if isinstance(value, dict) else vars(value)).items()
        return [name, *(node_of(part) for item in items for part in item)]

    data: bytes = msgpack.packb(node_of(settled), unicode_errors="replace")
    return data


def decode(data: bytes) -> journal.Settled:
    shared: list[object] = []

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        if node[0] == _SEEN:
            return shared[node[1]]
        kind, parts = _CLASSES[node[0]], map(build, node[1:])
        if issubclass(kind, tuple | msgspec.Struct):
            return tuple(parts) if kind is tuple else kind(*parts)
        shared.append(made := _CLASSES[node[0]].__new__(kind))
        if isinstance(made, list | set):
            made.extend(parts) if isinstance(made, list) else made.update(parts)
        else:
            dict.update(
                made if isinstance(made, dict) else vars(made), zip(parts, parts, strict=True)
            )
        return made

    settled: journal.Settled = build(msgpack.unpackb(data))
    return settled
