"""What the headers of exchanges say, and what happens when members' calls differ.

A header's text is a digest of the call's *signature*, which must be the same on all members, a
*way*, and a *note*, which need not be. If any member's way is the detour, all of them take it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array, DType, name_of
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm.procedure import Detour, Party, Raised, Reduction, Summand
from actorcomm.errors import Mismatch, name_ranks
from actorcomm.schedules.pattern import CLAIM_BYTES, Kind, Pattern
from actorcomm.transports.base import MAX_TEXT_BYTES, TEXT_AT, Exchange, Move, make_header

MAX_SIGNATURE_BYTES = 480
_DIRECT, _DETOUR = b"\0", b"\1"
_NOTE_AT = CLAIM_BYTES + 1
MAX_NOTE_BYTES = MAX_TEXT_BYTES - _NOTE_AT
CACHED_PATTERNS = 4096

pattern_of = lru_cache(CACHED_PATTERNS)(Pattern)
NO_MOVE = Pattern(Kind.ALL_REDUCE, (0,))
_NO_MOVE_IN_THE_QUEUE = Pattern(Kind.ALL_REDUCE, (0,), brief=False)

Planning = Callable[[tuple[bytes, ...]], Move]  # from each member's note


def describe(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{name_of(dtype)} {shape}"


def naming(algorithm: str) -> str:
    return "" if algorithm == "auto" else f", algorithm={algorithm}"


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=CLAIM_BYTES).digest()


def fit_text(text: str) -> str:
    """Shorten a signature to the limit. Texts that differ still do."""
    data = text.encode(errors="replace")
    if len(data) > MAX_SIGNATURE_BYTES:
        data = data[: MAX_SIGNATURE_BYTES - 24] + b"... #" + digest(data).hex().encode()
    return data.decode(errors="ignore")


@lru_cache(CACHED_PATTERNS)
def header_of(signature: str, note: bytes = b"", assumed: bytes = b"") -> bytes:
    """Its claim is this very text, unless the move rests on what the member has `assumed`."""
    signed = digest(signature.encode())
    claim = digest(signed + (b"assumes" + assumed if assumed else b"notes" + note))
    return make_header(claim, signed + _DIRECT + note)


@lru_cache(CACHED_PATTERNS)
def _for_detour(header: bytes) -> bytes:
    text = header[TEXT_AT:]
    return make_header(digest(_DETOUR), text[:CLAIM_BYTES] + _DETOUR + text[_NOTE_AT:])


def planned(
    party: Party,
    signature: str,
    header: bytes,
    move: Move | None,
    plan: Planning,
    sources: Sequence[Array] = (),
) -> Exchange:
    """Without a move, `sources` says on which side of the bus this member's data is."""
    needs_detour = party.fabric.carries_all and (move is None or move.pattern.longest > 0)
    if this_rank.gpu is not None and not needs_detour:
        arrays = sources if move is None else (move.target, *move.sources)
        needs_detour = any(map(sides.on_gpu, arrays))
    if needs_detour:
        header, move = _for_detour(header), None
    return Exchange(header, move, partial(_plan_unless_mismatch, party, signature, plan))


def fixed(party: Party, signature: str, move: Move) -> Exchange:
    """An exchange whose move follows from its signature."""
    return planned(party, signature, header_of(signature), move, lambda _: move)


def direct(party: Party, signature: str, move: Move) -> Exchange:
    """The same for arrays on the host, over our own links whatever the transport."""
    plan = partial(_plan_unless_mismatch, party, signature, lambda _: move)
    return Exchange(header_of(signature), move, plan)


def swapping(party: Party, signature: str, note: bytes) -> Exchange:
    """Its value is all members' notes. They are never the same twice, so none is cached."""
    header = header_of.__wrapped__(signature, note)
    return Exchange(header, None, partial(_plan_unless_mismatch, party, signature, nothing_but))


def nothing_but(value: object) -> Move:
    pattern = _NO_MOVE_IN_THE_QUEUE if isinstance(value, Raised | Detour) else NO_MOVE
    return Move(pattern, NO_DATA, (NO_DATA,), lambda _: value)


@lru_cache(CACHED_PATTERNS)
def meeting(signature: str) -> Reduction:
    """An exchange of nothing but headers."""
    signature = fit_text(signature)
    return Reduction(signature, header_of(signature), NO_MOVE, (0,), NO_DATA.dtype)


def move_of(party: Party, summand: Summand) -> Move:
    reduction, source, target, finish = summand
    if target is not None:
        return Move(reduction.pattern, target, (source,), finish, private=False)
    target = party.pool.empty_beside(source, reduction.shape, reduction.dtype)
    return Move(reduction.pattern, target, (source,), finish)


def mismatch(ranks: Sequence[int], calls: Sequence[str]) -> Raised:
    callers = defaultdict(list)
    for rank, call in zip(ranks, calls, strict=True):
        callers[call].append(rank)
    sides = ", but ".join(f"{name_ranks(who)} called {call}" for call, who in callers.items())
    return Raised(
        Mismatch(
            f"{sides}. All ranks must make the same calls in the same order. "
            "Nothing was changed, and the job can go on."
        )
    )


def _plan_unless_mismatch(
    party: Party, signature: str, plan: Planning, texts: tuple[bytes, ...]
) -> Move:
    if len({text[:CLAIM_BYTES] for text in texts}) == 1:
        notes = tuple([text[_NOTE_AT:] for text in texts])
        if any(text.startswith(_DETOUR, CLAIM_BYTES) for text in texts):
            return nothing_but(Detour(signature, partial(plan, notes)))
        return plan(notes)

    def finish(signatures: Array) -> Raised:
        return mismatch(party.ranks, [text.decode() for text in signatures])

    size, text = len(texts), np.dtype(f"S{MAX_SIGNATURE_BYTES}")
    pattern = pattern_of(Kind.ALL_GATHER, (text.itemsize,) * size, brief=False)
    return Move(pattern, np.empty(size, text), (np.array([signature.encode()], text),), finish)
