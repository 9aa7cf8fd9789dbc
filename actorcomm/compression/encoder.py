"""Codecs whose encodings cannot be added up, and the two ways in which those travel."""

import itertools
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.layout import as_array
from actorcomm.arrays.noise import seed_of
from actorcomm.compression.codec import Codec
from actorcomm.compression.norms import is_finite
from actorcomm.compression.piece import Deal, Encoded, Form, Gather, Piece, Rounds, Spread
from actorcomm.errors import InvalidArgument

DEFAULT_BLOCK = 256


class Encoder(Codec):
    """The base of your own codec. Error feedback, failures and statistics come with it.

    Arrays are flat, of float32 or float64, and numpy's or CuPy's as the tensor is.
    """

    # Whether any stretch of a tensor can be encoded alone, to arrays whose types and shapes follow
    # from its length. Then a rank's traffic does not grow with the number of ranks.
    blockwise: ClassVar[bool] = False

    @abstractmethod
    def encode(self, values: Array, seed: int) -> tuple[Array, ...]:
        """Return the arrays to send. `values` is finite, not empty, and must stay as it is.

        `seed` is for random choices, and differs by rank, tensor and call.
        """

    @abstractmethod
    def decode(self, encoded: tuple[Array, ...], out: Array) -> None:
        """Fill `out`, which is like the values, and with the same bits on every rank."""

    def _add(self, encoded: Encoded, total: Array, sign: int) -> None:
        self.decode(encoded, decoded := np.empty_like(total))
        (np.add if sign > 0 else np.subtract)(total, decoded, out=total)

    @property
    def _takes_slices(self) -> bool:
        return self.blockwise

    @property
    def _block(self) -> int:
        return DEFAULT_BLOCK

    def _reduce(self, piece: Piece) -> Rounds:
        return self._reduce_shares(piece) if self.blockwise else self._reduce_whole(piece)

    def _reduce_whole(self, piece: Piece) -> Rounds:
        seed = seed_of(piece.seed, piece.seat.place)
        encodings = yield Gather(self._take(piece.owed, seed) if piece.is_finite else None)
        with piece.decoding():
            if None in encodings:
                piece.total.fill(np.nan)
                return
            piece.total.fill(0)
            for encoded in encodings:
                self._add(encoded, piece.total, 1)
            piece.average(piece.total)

    def _reduce_shares(self, piece: Piece) -> Rounds:
        """Each share has an owner, which adds up all members' and encodes the sum for them.

        The error of that stays in the owner's residual, which it never rounds for itself. An
        encoding travels behind a flag that says whether it stands for finite values.
        """
        place, shares = piece.seat.place, self._shares(piece)
        if not piece.is_finite:
            piece.owed.fill(0)
        flag = _flag(piece.is_finite, piece.on_gpu)
        parts = [
            (flag, *self._take(values, seed_of(piece.seed, place, owner)))
            if (values := piece.owed[share]).size and owner != place
            else ()
            for owner, share in enumerate(shares)
        ]
        own, seed = piece.owed[shares[place]], seed_of(piece.seed, place, place)
        lengths = [share.stop - share.start for share in shares]
        known = {
            length: _form_of(part) for length, part in zip(lengths, parts, strict=True) if part
        }
        if own.size and own.size not in known:
            known[own.size] = _form_of((flag, *self._checked(own, seed)))
        forms = [known.get(length, ()) for length in lengths]
        for part, form in zip(parts, forms, strict=True):
            self._require_form(part or None, form)
        arrived = [*filter(None, (yield Deal(parts, forms)))]

        summed: Encoded = ()
        if own.size:
            with piece.decoding():
                for _, *encoded in arrived:
                    self._add(tuple(encoded), own, 1)
            is_whole = piece.is_finite and _all_set(arrived) and is_finite(own)
            if not is_whole:
                own.fill(0)
            summed = _flag(is_whole, piece.on_gpu), *self._take(piece.average(own), seed)
            self._require_form(summed, forms[place])
            own *= piece.seat.divisor
        sums = yield Spread(summed, forms)

        with piece.decoding():
            if not _all_set([*filter(None, sums)]):
                piece.total.fill(np.nan)
                return
            for share, each in zip(shares, sums, strict=True):
                if each:
                    self.decode(each[1:], piece.total[share])

    def _shares(self, piece: Piece) -> list[slice]:
        """By owner, in whole blocks. The owners rotate, so that small tensors spread out."""
        size, count = piece.owed.size, piece.seat.size
        blocks = -(-size // self._block)
        edges = [min(size, blocks * n // count * self._block) for n in range(count + 1)]
        shares = [slice(*ends) for ends in itertools.pairwise(edges)]
        return [shares[(owner + piece.number) % count] for owner in range(count)]

    def _take(self, values: Array, seed: int) -> Encoded:
        """Leaves in `values` what the encoding lacks."""
        encoded = self._checked(values, seed)
        self._add(encoded, values, -1)
        return encoded

    def _checked(self, values: Array, seed: int) -> Encoded:
        encoded = self.encode(values, seed)
        if not isinstance(encoded, tuple | list) or not encoded:
            raise InvalidArgument(
                f"encode() of {self} must return a tuple of one or more arrays; "
                f"got {type(encoded).__name__}"
            )
        what, gpu = f"each thing that encode() of {self} returns", sides.on_gpu(values)
        parts = [sides.convert(as_array(part, what), gpu=gpu) for part in encoded]
        return tuple(part.copy() if np.may_share_memory(part, values) else part for part in parts)

    def _require_form(self, encoded: Encoded | None, form: Form) -> None:
        if encoded is not None and _form_of(encoded) != form:
            raise InvalidArgument(
                f"encode() of {self} gave arrays of other types or shapes for as many values; "
                "such a codec cannot be blockwise"
            )


def _form_of(encoded: Encoded) -> Form:
    return tuple((part.dtype, part.shape) for part in encoded)


def _flag(is_set: bool, gpu: bool) -> Array:
    (flag := sides.empty((1,), BYTE, gpu)).fill(is_set)
    return flag


def _all_set(flagged: list[Encoded]) -> bool:
    if not flagged:
        return True
    return bool(sides.convert(np.concatenate([each[0] for each in flagged]), gpu=False).all())
