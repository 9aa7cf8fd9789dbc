"""Orders operations that depend on each other, and fuses those that can go as one."""

from collections.abc import Hashable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from actorcomm.errors import InvalidArgument

MAX_FUSED_BYTES = 25 << 20


class Item(NamedTuple):
    after: Sequence[str]
    kind: Hashable | None  # Items of one kind may be fused, and one of none may not.
    nbytes: int


def in_order(after: Mapping[str, Sequence[str]]) -> list[str]:
    """Each name after those that it depends on."""
    for name, earlier in after.items():
        if unknown := [other for other in earlier if other not in after]:
            raise InvalidArgument(f"{name!r} depends on {unknown[0]!r}, which is not in the plan")
    try:
        return list(TopologicalSorter(after).static_order())
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise InvalidArgument(f"the plan's calls wait for each other: {cycle}") from None


def order(items: Mapping[str, Item]) -> list[list[str]]:
    """The steps, each with the names that go as one.

    What cannot be fused goes as soon as it may, since that can only add to what can. Among the
    rest, the kind that heads the longest chain goes first. Ties go by name.
    """
    chain = dict.fromkeys(items, 0)
    for name in reversed(in_order({name: item.after for name, item in items.items()})):
        for earlier in items[name].after:
            chain[earlier] = max(chain[earlier], chain[name] + 1)
    sorter = TopologicalSorter({name: item.after for name, item in items.items()})
    sorter.prepare()
    steps: list[list[str]] = []
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=lambda name: (-chain[name], name))
        if taken := [name for name in ready if items[name].kind is None]:
            steps += [[name] for name in taken]
        else:
            taken = [name for name in ready if items[name].kind == items[ready[0]].kind]
            steps += _batches(taken, items)
        sorter.done(*taken)
        ready = list(set(ready).difference(taken))
    return steps


def _batches(names: Sequence[str], items: Mapping[str, Item]) -> list[list[str]]:
    batches: list[list[str]] = []
    nbytes = 0
    for name in names:
        nbytes += items[name].nbytes
        if not batches or nbytes > MAX_FUSED_BYTES:
            batches.append([])
            nbytes = items[name].nbytes
        batches[-1].append(name)
    return batches
