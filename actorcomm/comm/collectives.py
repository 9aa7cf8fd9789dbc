"""The collectives that move data without changing it. Each checks its arguments first."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides, values
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.layout import as_array, kind_of
from actorcomm.arrays.values import NO_DATA, NOTHING
from actorcomm.comm import exchanges, offers
from actorcomm.comm.exchanges import CACHED_PATTERNS, describe, fit_text, naming, pattern_of
from actorcomm.comm.offers import Recipe
from actorcomm.comm.procedure import Party, Raised, Task
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.topology import check_algorithm
from actorcomm.transports.base import Exchange, Move

_A_PLAIN_VALUE = values.outline_of(None, "x")


def check_member(what: str, rank: object, members: tuple[int, ...]) -> int:
    number = rank if type(rank) is int else require_count(what, rank, 0)
    if number not in members:
        raise InvalidArgument(f"{what} {number} is not a member; choose one of {members}")
    return number


def refusal(name: str, error: Exception) -> str:
    """The signature with which a refused call takes its turn, so that the others raise as well.

    Otherwise they would pair their call with this rank's next one.
    """
    return fit_text(f"{name} with a bad argument ({error})")


def outdated(name: str, party: Party) -> Exchange:
    """For a call whose arguments were right until a sync ahead of it changed the members."""
    error = InvalidArgument(
        f"the members became {party.ranks} after {name} was called; wait for sync() first"
    )
    return exchanges.fixed(party, refusal(name, error), exchanges.nothing_but(Raised(error)))


def dense_input(x: object) -> Array:
    if type(x) is np.ndarray and x.flags.carray and x.dtype.isnative:
        return x
    return sides.convert(as_array(x, "x"))


def _row(x: object) -> Array:
    try:
        return dense_input(x)
    except InvalidArgument as error:
        error.add_note("To collect values of other kinds, use all_gather_list().")
        raise


@lru_cache(CACHED_PATTERNS)
def _stacking(dtype: DType, shape: tuple[int, ...], algorithm: str) -> tuple[str, int]:
    signature = fit_text(f"all_gather({describe(dtype, shape)}{naming(algorithm)})")
    return signature, math.prod(shape) * dtype.itemsize


@lru_cache(CACHED_PATTERNS)
def even_gather(nbytes: int, size: int, algorithm: str) -> Pattern:
    return Pattern(Kind.ALL_GATHER, (nbytes,) * size, algorithm=algorithm)


def all_gather(x: object, algorithm: str) -> Task:
    source = _row(x)
    algorithm = check_algorithm(Kind.ALL_GATHER, algorithm)
    signature, nbytes = _stacking(source.dtype, source.shape, algorithm)
    finish = None if source is x else kind_of(x, scalars=False)

    def begin(party: Party) -> Exchange:
        size = len(party.ranks)
        target = party.pool.empty_beside(source, (size, *source.shape), source.dtype)
        move = Move(even_gather(nbytes, size, algorithm), target, (source,), finish)
        return exchanges.fixed(party, signature, move)

    return Task(signature, begin)


def all_gather_list(x: object, algorithm: str) -> Task:
    signature = f"all_gather_list(x{naming(check_algorithm(Kind.ALL_GATHER, algorithm))})"
    packed = values.pack(x, "x")
    return Task(signature, lambda party: offers.publish(signature, packed, party, algorithm))


def gather(x: object, root: object, members: tuple[int, ...]) -> Task:
    source, taker = _row(x), check_member("root", root, members)
    signature = fit_text(f"gather({describe(source.dtype, source.shape)}, root={taker})")

    def begin(party: Party) -> Exchange:
        if taker not in party.ranks:
            return outdated("gather", party)
        size, nbytes, is_root = len(party.ranks), source.nbytes, party.ranks[party.place] == taker
        sends = tuple([nbytes * (rank == taker) for rank in party.ranks])
        pattern = pattern_of(
            Kind.ALL_TO_ALL, (nbytes * is_root,) * size, sends=sends, longest=nbytes
        )
        if is_root:
            target = party.pool.empty_beside(source, (size, *source.shape), source.dtype)
            move = Move(pattern, target, [source] * size, kind_of(x, scalars=False))
        else:
            move = Move(pattern, NO_DATA, [source] * size, lambda _: None)
        return exchanges.fixed(party, signature, move)

    return Task(signature, begin, (taker,))


def broadcast(x: Any, root: object, algorithm: str, rank: int, members: tuple[int, ...]) -> Task:
    giver = check_member("root", root, members)
    signature = f"broadcast(root={giver}{naming(check_algorithm(Kind.ALL_GATHER, algorithm))})"
    if rank == giver:
        outline, data = values.pack(x, "x")
    elif x is None:
        outline, data = NOTHING
    else:
        is_plain = isinstance(x, bytes | np.generic)
        is_array = isinstance(x, np.ndarray) or not (is_plain or foreign.view(x, "x") is None)
        outline = values.outline_of(x, "x") if is_array else _A_PLAIN_VALUE
        # It gives nothing, but on the side on which it wants its result.
        on_gpu = is_array and sides.on_gpu(as_array(x, "x"))
        data = sides.empty((0,), NO_DATA.dtype, True) if on_gpu else NO_DATA

    def begin(party: Party) -> Exchange:
        if giver not in party.ranks:
            return outdated("broadcast", party)
        cook = partial(_broadcasting, giver, algorithm)
        return offers.offer(signature, outline, (data,), cook, party)

    return Task(signature, begin, (giver,))


def _broadcasting(
    giver: int, algorithm: str, party: Party, outlines: Sequence[bytes]
) -> Recipe | Raised:
    place = party.ranks.index(giver)
    readers = {outline: values.reader(outline) for outline in set(outlines) if outline}
    # A rank that passed None takes what comes. One that passed something must agree.
    given = [readers[outline or outlines[place]] for outline in outlines]
    if len({reader.array for reader in given}) > 1:
        what = ["a plain value" if each.array is None else describe(*each.array) for each in given]
        return exchanges.mismatch(party.ranks, [f"broadcast({x}, root={giver})" for x in what])
    offered = [offers.reader_of(b"")] * len(outlines)
    offered[place] = given[party.place] if given[place].array else given[place]
    return offers.spreading(party, offered, algorithm, place)


def scatter(parts: object, root: object, rank: int, members: tuple[int, ...]) -> Task:
    giver = check_member("root", root, members)
    signature = f"scatter(root={giver})"
    packed = _packed_parts(parts, members) if rank == giver else [NOTHING] * len(members)

    def begin(party: Party) -> Exchange:
        by_rank = dict(zip(members, packed, strict=True))
        if giver not in party.ranks or not by_rank.keys() >= set(party.ranks):
            return outdated("scatter", party)
        remaining = [by_rank[taker] for taker in party.ranks]
        return offers.deal(signature, remaining, party.ranks.index(giver), party)

    return Task(signature, begin, (giver,))


def all_to_all(parts: object, members: tuple[int, ...]) -> Task:
    packed = _packed_parts(parts, members)

    def begin(party: Party) -> Exchange:
        if party.ranks != members:
            return outdated("all_to_all", party)
        return offers.deal("all_to_all()", packed, None, party)

    return Task("all_to_all()", begin, None)


def _packed_parts(parts: Any, members: tuple[int, ...]) -> list[values.Packed]:
    is_array = isinstance(parts, np.ndarray) or foreign.is_tensor(parts) or foreign.is_cupys(parts)
    is_array = is_array and parts.ndim > 0
    if not (is_array or isinstance(parts, list | tuple)):
        got = type(parts).__name__
    elif len(parts) != len(members):
        got = str(len(parts))
    else:
        return [values.pack(part, "a part") for part in parts]
    raise InvalidArgument(f"parts must be a list of {len(members)}, one for each member; got {got}")
