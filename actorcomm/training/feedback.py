"""A trainer's codec residuals, which change only when a whole step commits."""

from collections.abc import Iterable, Mapping

from actorcomm.arrays.dtypes import Array
from actorcomm.comm.exchanges import describe
from actorcomm.compression.codec import Codec
from actorcomm.compression.keys import Memory, Residual, Slot
from actorcomm.compression.piece import Piece, Rounds, reduce_dense


class _Repayment(Codec):
    """Sends all that is owed, where tuning has turned compression off."""

    def __str__(self) -> str:
        return "none"

    def _reduce(self, piece: Piece) -> Rounds:
        return reduce_dense(piece)


class Feedback:
    def __init__(self) -> None:
        self.memories: dict[str, Memory] = {}
        self.last_codec: str | None = None  # of the last step, and the same on all ranks

    def codec_for(self, wanted: Codec | None) -> Codec | None:
        """For the coming step."""
        last, self.last_codec = self.last_codec, None if wanted is None else str(wanted)
        if last is None:
            self.memories = self.memories if wanted else {}
        elif last != self.last_codec:  # A warm start fits only the codec that made it.
            self.memories = {n: each._replace(start=None) for n, each in self.memories.items()}
            return wanted or _Repayment()
        return wanted

    def lend(self, name: str) -> Slot:
        """One that an attempt may change."""
        return Slot(name, memory=self.memories.get(name, Memory()))

    def commit(self, slots: Iterable[Slot]) -> None:
        self.memories.update((slot.name, slot.memory) for slot in slots)

    def export(self, sums: Mapping[str, Array]) -> list[Residual]:
        """They are parts of a sum, so another number of ranks owes as much without scaling."""
        return [
            Residual(name, "", describe(own.dtype, own.shape), False, *self.memories[name][:3])
            for name, own in sums.items()
            if name in self.memories
        ]

    def restore(self, residuals: Iterable[Residual]) -> None:
        self.memories = {str(r.key): Memory(r.values, r.calls, r.start) for r in residuals}
