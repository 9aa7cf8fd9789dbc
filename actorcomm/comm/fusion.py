"""Runs small all-reduces that stand one behind another in a queue as one exchange.

Members have queued different numbers of them when the first one starts. So each notes a digest for
several lengths of its run, and the longest that is the same on all is fused.
"""

import bisect
import hashlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.loops import address
from actorcomm.comm import exchanges
from actorcomm.comm.procedure import Party, Pending, Steps, Summand
from actorcomm.schedules.pattern import Kind
from actorcomm.transports.base import Move

SMALL_BYTES = 64 << 10  # A larger array takes longer to copy than an exchange takes.
MAX_FUSED_BYTES = 4 << 20
MAX_FUSED = 1024
_MARK_BYTES = 10  # a length, and the digest of that many calls


class Fused(NamedTuple):
    values: list[Any]  # of the first so many operations in the queue
    shares: list[float]  # of the bytes


def run_of(queue: Iterable[Pending]) -> list[Summand]:
    """The operations from the head on that could go as one."""
    run: list[Summand] = []
    written: list[tuple[int, int]] = []  # ranges of addresses, in order
    kinds, nbytes = set(), 0
    for pending in queue:
        if pending.summand is None:
            break
        reduction, source, target, _ = pending.summand
        pattern = reduction.pattern
        kinds.add((pattern.op, pattern.dtype, pattern.algorithm, pending.needs, pending.epoch))
        nbytes += pattern.nbytes
        fits = 0 < pattern.nbytes <= SMALL_BYTES and nbytes <= MAX_FUSED_BYTES
        # One that reads what an earlier one writes has to wait for it.
        if len(kinds) > 1 or not fits or (written and _overlaps(written, _span(source))):
            break
        if target is not None:
            bisect.insort(written, _span(target))
        run.append(pending.summand)
    return run


def _span(array: Array) -> tuple[int, int]:
    return (start := address(array)), start + array.nbytes


def _overlaps(spans: list[tuple[int, int]], span: tuple[int, int]) -> bool:
    at = bisect.bisect(spans, span)
    return any(start < span[1] and span[0] < stop for start, stop in spans[max(0, at - 1) : at + 1])


def fuse(run: Sequence[Summand], party: Party) -> Steps:
    signature, marks, calls = run[0].reduction.signature, [], hashlib.blake2b(digest_size=8)
    for length, summand in enumerate(run, 1):
        calls.update(summand.reduction.header)
        if length == len(run) or (length > 1 and length.bit_count() == 1):
            marks.append(length.to_bytes(2) + calls.digest())

    def plan(notes: tuple[bytes, ...]) -> Move:
        common = set(marks)
        for note in set(notes):
            common &= {note[at : at + _MARK_BYTES] for at in range(0, len(note), _MARK_BYTES)}
        if not common:
            return exchanges.move_of(party, run[0])
        return _joint_move(party, run[: int.from_bytes(max(common)[:2])])

    header = exchanges.header_of(signature, b"".join(marks))
    return (yield exchanges.planned(party, signature, header, None, plan))


def _joint_move(party: Party, run: Sequence[Summand]) -> Move:
    first, flat = run[0].reduction.pattern, np.concatenate([s.source for s in run], axis=None)
    edges = list(accumulate((summand.source.size for summand in run), initial=0))

    def finish(total: Array) -> Fused:
        fused = Fused([], [])
        for (reduction, _, target, finish), (start, stop) in zip(run, pairwise(edges), strict=True):
            result = total[start:stop].reshape(reduction.shape)
            if target is None:
                target = result.copy()  # A view would keep all the others' memory.
            else:
                np.copyto(target, result)
            fused.values.append(target if finish is None else finish(target))
            fused.shares.append((stop - start) / len(total))
        return fused

    pattern = exchanges.pattern_of(
        Kind.ALL_REDUCE, (flat.nbytes,), first.dtype, first.op, first.algorithm
    )
    return Move(pattern, party.pool.empty(flat.shape, first.dtype), (flat,), finish)
