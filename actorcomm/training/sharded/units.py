"""How ZeRO cuts the parameters into shards, and who holds each. Pure, and the same on all ranks."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from actorcomm.arrays.dtypes import DType

Form = tuple[int, DType]  # a parameter's size and type


@dataclass(frozen=True, slots=True)
class Unit:
    """Parameters of one type, all frozen or none, which are cut and sent as one flat array."""

    stretches: Mapping[str, slice]
    dtype: DType
    size: int

    def shard(self, slot: int, slots: int) -> slice:
        base, extra = divmod(self.size, slots)
        return slice(*(each * base + min(each, extra) for each in (slot, slot + 1)))

    def parts(self, shard: slice) -> Iterable[tuple[str, int, int, slice]]:
        """Each parameter's name, its stretch in the shard, and where that lies in the shard."""
        for name, whole in self.stretches.items():
            start, stop = max(whole.start, shard.start), min(whole.stop, shard.stop)
            if start < stop:
                within = slice(start - shard.start, stop - shard.start)
                yield name, start - whole.start, stop - whole.start, within


def units_of(
    names: Sequence[str], forms: Mapping[str, Form], frozen: Collection[str]
) -> list[Unit]:
    kinds: dict[tuple[DType, bool], list[str]] = {}
    for name in names:
        kinds.setdefault((forms[name][1], name in frozen), []).append(name)
    units = []
    for (dtype, _), alike in kinds.items():
        edges = [0, *itertools.accumulate(forms[name][0] for name in alike)]
        stretches = zip(alike, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        units.append(Unit(dict(stretches), dtype, edges[-1]))
    return units


def choose_holders(nodes: Mapping[int, int], replicas: int) -> list[tuple[int, ...]]:
    """Each rank is first for one slot. The others are on other nodes, where there are any."""
    ranks, load = list(nodes), Counter[int]()
    slots = [[rank] for rank in ranks]
    for _ in range(min(replicas, len(ranks)) - 1):
        for slot, holders in enumerate(slots):
            used = {nodes[rank] for rank in holders}
            others = (rank for rank in [*ranks[slot:], *ranks[:slot]] if rank not in holders)
            holders.append(min(others, key=lambda rank: (nodes[rank] in used, load[rank])))
            load[holders[-1]] += 1
    return [*map(tuple, slots)]
