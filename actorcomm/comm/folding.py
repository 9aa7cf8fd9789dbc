"""An all-reduce of GPU and CPU members together, folded as `schedules/crossing.py` describes."""

from itertools import accumulate

from actorcomm.arrays import kernels, sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array, by_name, is_narrow_float
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges
from actorcomm.comm.exchanges import pattern_of
from actorcomm.comm.procedure import Party, Steps
from actorcomm.comm.staging import on_side
from actorcomm.schedules.crossing import gpu_shares
from actorcomm.schedules.pattern import Kind
from actorcomm.transports.base import Exchange, Move
from actorcomm.transports.carry import Carrier

ALGORITHM = "nccl+host"


class Fold:
    """Its three steps come in order. Only members with a GPU take the second."""

    def __init__(self, move: Move, signature: str, party: Party, gpus: tuple[int, ...]) -> None:
        self._move, self._signature, self._party, self._gpus = move, signature, party, gpus
        size = len(party.ranks)
        self._shares = gpu_shares(move.pattern, gpus, size)
        self._own_bytes, self._has_gpu = self._shares[party.place], party.place in gpus
        # What this member trades with each: its own share with CPUs, or theirs with GPUs.
        with_cpus = tuple(0 if place in gpus else self._own_bytes for place in range(size))
        self._trades = with_cpus if self._has_gpu else self._shares
        self._from_cpus = self._own = self._total = NO_DATA

    def gather_shares(self) -> Steps:
        if self._has_gpu:
            pinned = this_rank.require().pinned((sum(self._trades),), BYTE)
            self._from_cpus = yield self._trade(pinned, None)
        else:
            starts, source = accumulate(self._shares, initial=0), self._move.sources[0]
            places = zip(starts, self._shares, strict=False)
            yield self._trade(NO_DATA, [sides.view(source, at, (n,), BYTE) for at, n in places])

    def reduce_on_gpus(self, carrier: Carrier) -> None:
        pattern, target, [source], _, _ = self._move
        dtype, size = pattern.dtype, len(self._party.ranks)
        wide = by_name("float32") if is_narrow_float(dtype) else dtype
        op = "sum" if pattern.op == "mean" else pattern.op
        counts = tuple(self._shares[place] for place in self._gpus)
        length, cpus = self._own_bytes // dtype.itemsize, size - len(counts)

        rows = sides.empty((1 + cpus, length), wide, True)
        sides.copy(rows[1:], sides.view(self._from_cpus, 0, (cpus, length), dtype))
        widened = tuple(count // dtype.itemsize * wide.itemsize for count in counts)
        given = sides.flat_bytes(sides.convert(source, wide, gpu=True))
        scattering = pattern_of(Kind.REDUCE_SCATTER, widened, wide, op)
        carrier.carry(scattering, sides.flat_bytes(rows[0]), [given])

        share = sides.empty((length,), wide, True)
        kernels.combine(share, rows, op)
        if pattern.op == "mean":
            kernels.divide(share, size)
        self._own = sides.flat_bytes(sides.convert(share, dtype))
        # A target on the GPU is always private.
        self._total = target if sides.on_gpu(target) else sides.empty(target.shape, dtype, True)
        gathering = pattern_of(Kind.ALL_GATHER, counts)
        carrier.carry(gathering, sides.flat_bytes(self._total), [self._own])

    def spread_shares(self) -> Steps:
        """It commits, since a GPU member comes here only with its whole result. Returns that."""
        if self._has_gpu:
            yield self._trade(NO_DATA, [on_side(self._own, gpu=False)] * len(self._trades))
            return self._total
        _, target, _, _, private = self._move
        target = target if private else self._party.pool.empty(target.shape, target.dtype)
        return (yield self._trade(target, None))

    def _trade(self, target: Array, sources: list[Array] | None) -> Exchange:
        """Take all that is traded, or with sources give it."""
        nothing = (0,) * len(self._trades)
        counts, sends = (self._trades, nothing) if sources is None else (nothing, self._trades)
        pattern = pattern_of(Kind.ALL_TO_ALL, counts, sends=sends, longest=max(self._shares))
        move = Move(pattern, target, sources or [NO_DATA] * len(nothing))
        return exchanges.direct(self._party, self._signature, move)
