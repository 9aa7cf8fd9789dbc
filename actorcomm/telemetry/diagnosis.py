"""Names what holds a job back, from its ranks' figures. It is pure."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from actorcomm.errors import name_ranks, printable
from actorcomm.telemetry.figures import RECENT, WORK, Part, RankStats, Sample
from actorcomm.telemetry.wording import duration, share, size, speed

SHORTEST_EVIDENCE_S = 2.0
STALL_S = 5.0
TREND_CHANGE = 0.05
STRAGGLER_LEAD = 0.25  # of the time, that a rank is busy while a typical one waits
BUSY_LINK = 0.2  # of the time
SLOW_LINK_FACTOR, SLOW_LINK_BYTES_PER_S = 5, 100e6
MOST_COMMUNICATION = 0.3
LEAST_UTILISATION = 0.7
MOST_PRESSURE = 0.95
MOST_IMBALANCE, HARMLESS_GAP_BYTES = 0.1, 256 << 20
MAX_NAMED_LINKS = 3

Ranks = Mapping[int, RankStats]
Shares = Mapping[int, Mapping[Part, float]]  # of each rank's time
Trend = Literal["improving", "stable", "degrading"]
Cause = Literal[
    "stall",
    "straggler",
    "slow link",
    "communication",
    "low utilisation",
    "memory pressure",
    "memory imbalance",
]


class Bottleneck(Struct, frozen=True):
    """Something that holds the job back, the `ranks` that cause it, and what to do."""

    kind: Cause
    ranks: tuple[int, ...]  # that are the cause; of a link, the sender and the receiver
    evidence: str
    advice: str

    def __str__(self) -> str:
        return printable(f"{self.kind}: {self.evidence}. {self.advice}.")


class Efficiency(Struct, frozen=True):
    """`total` is the share of the time in which the mean rank is not blocked in an operation. It
    is `balance`, the mean rank's against the busiest's, times `communication`, the busiest's."""

    total: float
    balance: float
    communication: float
    parts: dict[Part, float]  # the mean rank's shares of its time


class Diagnosis(Struct, frozen=True):
    """What `Stats.diagnose()` finds. Print it."""

    trend: Trend | None = None
    efficiency: Efficiency | None = None
    bottlenecks: tuple[Bottleneck, ...] = ()

    def __str__(self) -> str:
        lines = []
        if (found := self.efficiency) is not None:
            parts = sorted(found.parts.items(), key=lambda item: -item[1])
            lines += [
                f"time: {', '.join(f'{part} {share(s)}' for part, s in parts if s >= 0.005)}",
                f"efficiency: {share(found.total)} = balance {share(found.balance)} x "
                f"communication {share(found.communication)}",
            ]
        if self.trend is not None:
            lines.append(f"trend: {self.trend}")
        lines += map(str, self.bottlenecks)
        if not self.bottlenecks:
            lines.append("no bottleneck found")
        return "\n".join(lines)


def diagnose(ranks: Ranks) -> Diagnosis:
    # A newcomer that waits to be let in holds nobody up, and has not got its state yet.
    if any(each.seconds > 0 for each in ranks.values()):
        ranks = {r: each for r, each in ranks.items() if not _is_at_the_door(each)}
    shares = {rank: found for rank, each in ranks.items() if (found := shares_of(each))}
    causes = [*_stalls(ranks)]
    if not causes:  # A stall spoils every share of the time.
        causes = [*_stragglers(shares or _by_operations(ranks)), *_slow_links(ranks)]
        may_stall = any(each.wait and each.wait.seconds >= 1 for each in ranks.values())
        if not (may_stall or any(each.kind == "slow link" for each in causes)):
            causes += _communication(shares)
        causes += _low_utilisation(ranks, shares, is_explained=bool(causes))
    histories = [(each.training or each).history for each in ranks.values()]
    trend = _trend(max(histories, key=len, default=()))
    return Diagnosis(trend, _efficiency(shares), (*causes, *_memory(ranks)))


def shares_of(rank: RankStats) -> dict[Part, float]:
    """Of its time, or none if that is too short to say anything."""
    parts: dict[Part, float] = {} if rank.training is None else rank.training.parts
    if not parts and (blocked := rank.communication_seconds) is not None:
        parts = {"communication": blocked, "other": rank.seconds - blocked}
    if (seconds := sum(parts.values())) < SHORTEST_EVIDENCE_S:
        return {}
    return {part: min(max(each / seconds, 0.0), 1.0) for part, each in parts.items()}


def awaited_by(rank: int, ranks: Ranks) -> tuple[int, ...]:
    """Over links a rank names all its peers, so those that wait too are left out if any is left."""
    if (wait := ranks[rank].wait) is None:
        return ()
    absent = tuple(peer for peer in wait.ranks if peer not in ranks or ranks[peer].wait is None)
    return absent or wait.ranks


def memory_by_rank(ranks: Ranks) -> dict[int, int]:
    kind = "gpu" if all("gpu" in each.memory for each in ranks.values()) else "resident"
    return {rank: each.memory[kind] for rank, each in ranks.items() if kind in each.memory}


def imbalance_of(memory: Mapping[int, int]) -> float | None:
    most = max(memory.values(), default=0)
    return (most - min(memory.values())) / most if most and len(memory) > 1 else None


def _is_at_the_door(rank: RankStats) -> bool:
    return rank.seconds == 0 and not (rank.wait and rank.wait.ranks)


def _trend(history: Sequence[Sample]) -> Trend | None:
    if len(history) < 2 * RECENT:
        return None
    before, now = (
        sum(each.count for each in half) / sum(each.seconds for each in half)
        for half in (history[-2 * RECENT : -RECENT], history[-RECENT:])
    )
    if now > before * (1 + TREND_CHANGE):
        return "improving"
    return "degrading" if now < before * (1 - TREND_CHANGE) else "stable"


def _by_operations(ranks: Ranks) -> Shares:
    """Where the program's waits are not seen, a late rank's operations still take least time."""
    return {
        rank: {"communication": min(each.collective_seconds / each.seconds, 1.0)}
        for rank, each in ranks.items()
        if each.seconds >= SHORTEST_EVIDENCE_S
    }


def _busy(shares: Shares) -> dict[int, float]:
    return {rank: 1 - parts["communication"] for rank, parts in shares.items()}


def _efficiency(shares: Shares) -> Efficiency | None:
    if not shares:
        return None
    busy = _busy(shares).values()
    mean, most = statistics.fmean(busy), max(busy)
    names = dict.fromkeys(part for parts in shares.values() for part in parts)
    parts = {n: statistics.fmean(each.get(n, 0) for each in shares.values()) for n in names}
    return Efficiency(mean, mean / most if most else 1.0, most, parts)


def _stalls(ranks: Ranks) -> Iterator[Bottleneck]:
    waits = {
        r: each.wait for r, each in ranks.items() if each.wait and each.wait.seconds >= STALL_S
    }
    if not waits:
        return
    named = {peer for rank in waits for peer in awaited_by(rank, ranks)}
    absent = sorted(peer for peer in named if peer not in ranks or ranks[peer].wait is None)
    waiters = [rank for rank, wait in waits.items() if not set(absent).isdisjoint(wait.ranks)]
    longest = max((waits[rank] for rank in waiters or waits), key=lambda wait: wait.seconds)
    held = f"{duration(longest.seconds)} in {longest.operation}"
    if absent:
        evidence = f"{name_ranks(absent)} kept {name_ranks(waiters)} waiting for {held}"
        advice = "See with `actorcomm stacks` on that host why the call is not made"
    elif named:
        evidence = f"{name_ranks(waits)} wait for each other, the longest for {held}"
        advice = "Check that all make their calls in the same order, and that the network is up"
    else:
        evidence = f"{name_ranks(waits)} waited {held} for the job's members to be settled"
        advice = "The node's output says whether it waits for ranks or for a quorum"
    yield Bottleneck("stall", tuple(absent or waits), evidence, advice)


def _stragglers(shares: Shares) -> Iterator[Bottleneck]:
    if len(busy := _busy(shares)) < 2:
        return
    typical = statistics.median_low(busy.values())
    if slow := [rank for rank, each in busy.items() if each - typical > STRAGGLER_LEAD]:
        worst, other = max(slow, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        excess = {part: s - shares[other].get(part, 0) for part, s in shares[worst].items()}
        part = max(excess, key=excess.__getitem__)
        evidence = (
            f"{name_ranks(slow)}, busy {share(busy[worst])} of the time against "
            f"{share(typical)} on a typical rank"
        )
        advice = "Give it less work, as a trainer does with balance=True, or `actorcomm drain` it"
        if part not in WORK and len(excess) > 2:
            evidence, advice = f"{evidence}, mostly in {part}", _ADVICE_BY_PART[part]
        yield Bottleneck("straggler", tuple(slow), evidence, advice)


def _slow_links(ranks: Ranks) -> Iterator[Bottleneck]:
    links = [
        (link.bandwidth, peer, rank, link.seconds / each.seconds)
        for rank, each in ranks.items()
        for peer, link in each.links.items()
        if link.medium == "tcp" and link.bandwidth and each.seconds >= SHORTEST_EVIDENCE_S
    ]
    best = max((link[0] for link in links), default=0)
    limit = max(best / SLOW_LINK_FACTOR, SLOW_LINK_BYTES_PER_S)
    slow = sorted(link for link in links if link[0] < limit and link[3] >= BUSY_LINK)
    for rate, sender, receiver, busy in slow[:MAX_NAMED_LINKS]:
        others = f", against {speed(best)} on the best" if best > 2 * rate else ""
        yield Bottleneck(
            "slow link",
            (sender, receiver),
            f"rank {sender} to rank {receiver} carries {speed(rate)}{others}, and is busy "
            f"{share(min(busy, 1))} of the time",
            "Check it with `actorcomm doctor`, or send less with a codec or LocalSGD",
        )


def _communication(shares: Shares) -> Iterator[Bottleneck]:
    if shares and (least := 1 - max(_busy(shares).values())) > MOST_COMMUNICATION:
        who = "even the busiest rank" if len(shares) > 1 else name_ranks(shares)
        yield Bottleneck(
            "communication",
            tuple(shares),
            f"{who} is blocked in operations {share(least)} of the time",
            "Compute more for each call, with a larger batch or fewer ranks, or use a codec",
        )


def _low_utilisation(ranks: Ranks, shares: Shares, is_explained: bool) -> Iterator[Bottleneck]:
    idle = {
        rank: 1 - parts["communication"] - sum(parts.get(part, 0) for part in WORK)
        for rank, parts in shares.items()
        if ranks[rank].training is not None
    }
    if idle and statistics.median_low(idle.values()) > 1 - LEAST_UTILISATION:
        worst = max(idle, key=idle.__getitem__)
        part = max(_ADVICE_BY_PART, key=lambda part: shares[worst].get(part, 0))
        evidence = f"rank {worst} spends {share(shares[worst][part])} of its time in {part}"
        slack = tuple(rank for rank, each in idle.items() if each > 1 - LEAST_UTILISATION)
        yield Bottleneck("low utilisation", slack, evidence, _ADVICE_BY_PART[part])
        return
    gpus = {rank: gpu.utilisation for rank in shares if (gpu := ranks[rank].gpu) is not None}
    low = {r: each for r, each in gpus.items() if each is not None and each < LEAST_UTILISATION}
    if low and not is_explained:
        evidence = f"the GPU of {name_ranks(low)} is in use {share(min(low.values()))} of the time"
        advice = "Raise micro_batch, and keep .item() and other waits for the GPU out of the loop"
        yield Bottleneck("low utilisation", tuple(low), evidence, advice)


def _memory(ranks: Ranks) -> Iterator[Bottleneck]:
    pressures = {rank: each.memory_pressure or 0 for rank, each in ranks.items()}
    if full := [rank for rank, each in pressures.items() if each > MOST_PRESSURE]:
        evidence = f"the memory of {name_ranks(full)} is {share(max(pressures.values()))} full"
        advice = "Lower micro_batch, or use recompute, zero_stage or offload"
        yield Bottleneck("memory pressure", tuple(full), evidence, advice)
    memory = memory_by_rank(ranks)
    least = min(memory, key=memory.__getitem__, default=0)
    heavy = {
        rank: each
        for rank, each in memory.items()
        if each - memory[least] > max(MOST_IMBALANCE * each, HARMLESS_GAP_BYTES)
    }
    if heavy:
        most = max(heavy, key=heavy.__getitem__)
        yield Bottleneck(
            "memory imbalance",
            tuple(heavy),
            f"rank {most} holds {size(memory[most])} and rank {least} {size(memory[least])}",
            "Look for what only that rank keeps, or even out the stages of a pipeline",
        )


_ADVICE_BY_PART: dict[Part, str] = {
    "data": "Raise num_workers, or move the data to a faster disk",
    "checkpoint": "Save less often, or to a faster disk",
    "other": "Take work out of the loop between two steps, or make the steps larger",
}
