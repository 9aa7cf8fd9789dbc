"""Who gives whom which stretch of the state. Pure, and the same on all ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

Bounds = tuple[int, int]
Holding = Mapping[str, Sequence[Bounds]]  # stretches of flat parameters, by key

BATCH_VALUES = 1 << 21  # that move in one exchange, unless a single key has more


class Stock(NamedTuple):
    """One member's. A *draft* is from the top of its script, and counts only as a last resort."""

    has: Holding
    drafts: Collection[str]
    wants: Holding


class Transfer(NamedTuple):
    giver: int  # places among the members
    taker: int
    key: str
    start: int
    stop: int


class Plan(NamedTuple):
    transfers: dict[str, list[Transfer]]  # also those from a member to itself
    missing: list[str]  # the keys that somebody wants more of than there is

    def batches(self) -> Iterator[list[str]]:
        keys, size = list[str](), 0
        for key, transfers in self.transfers.items():
            keys.append(key)
            if (size := size + sum(each.stop - each.start for each in transfers)) >= BATCH_VALUES:
                yield keys
                keys, size = [], 0
        yield from [keys] if keys else []


def plan(stocks: Sequence[Stock], are_in_place: bool = True) -> Plan:
    """If they `are_in_place`, one that has just what it wants of a key gets no transfer for it."""
    result = Plan({}, [])
    for key in dict.fromkeys(key for stock in stocks for key in stock.wants):
        having = [place for place, stock in enumerate(stocks) if stock.has.get(key)]
        givers = [place for place in having if key not in stocks[place].drafts] or having[:1]
        transfers, is_short = result.transfers.setdefault(key, []), False
        for taker, stock in enumerate(stocks):
            wanted = [*stock.wants.get(key, ())]
            is_kept = are_in_place and taker in givers and key not in stock.drafts
            if is_kept and wanted == [*stock.has[key]]:
                continue
            # Itself first, and then those after it, which spreads the giving.
            for giver in sorted(givers, key=lambda giver: (giver - taker) % len(stocks)):
                for bounds in stocks[giver].has[key]:
                    transfers += (
                        Transfer(giver, taker, key, *each) for each in overlap(wanted, bounds)
                    )
                    wanted = without(wanted, bounds)
            is_short |= bool(wanted)
        result.missing.extend([key] * is_short)
    return result


def overlap(stretches: Sequence[Bounds], other: Bounds) -> list[Bounds]:
    common = ((max(start, other[0]), min(stop, other[1])) for start, stop in stretches)
    return [(start, stop) for start, stop in common if start < stop]


def without(stretches: Sequence[Bounds], other: Bounds) -> list[Bounds]:
    rests = (((a, min(b, other[0])), (max(a, other[1]), b)) for a, b in stretches)
    return [(start, stop) for pair in rests for start, stop in pair if start < stop]
