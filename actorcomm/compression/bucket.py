"""Takes several pieces through their rounds together. All of this runs on the compressor."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from actorcomm.compression.piece import Piece, Rounds, Transfer
from actorcomm.compression.shipments import Shipment, Shipper, kind_of, on_side


class Round(NamedTuple):
    shipments: list[Shipment]
    is_last: bool


class Bucket:
    def __init__(self, shipper: Shipper, work: Sequence[tuple[Piece, Rounds]]) -> None:
        self._shipper, self._work = shipper, work
        self._under_way: list[tuple[Shipment, list[int]]] = []  # each with its pieces' numbers
        self.nbytes, self.seconds = 0, 0.0

    def advance(self, arrived: Sequence[Any] | None = None) -> Round:
        """Takes the values of the last round's travels, and gives the next round."""
        began = time.perf_counter()
        kinds: dict[object, dict[int, Transfer]] = {}
        for number, answer in sorted(self._answers(arrived).items()):
            piece, rounds = self._work[number]
            try:
                transfer = rounds.send(on_side(answer, piece.on_gpu))
            except StopIteration:
                continue
            kinds.setdefault(kind_of(transfer), {})[number] = transfer
        self._under_way = [(self._ship(alike), [*alike]) for alike in kinds.values()]
        shipments = [shipment for shipment, _ in self._under_way]
        self.nbytes += sum(shipment.nbytes for shipment in shipments)
        self.seconds += time.perf_counter() - began
        is_last = all(each.is_last for alike in kinds.values() for each in alike.values())
        return Round(shipments, is_last)

    def _answers(self, arrived: Sequence[Any] | None) -> dict[int, Any]:
        if arrived is None:
            return dict.fromkeys(range(len(self._work)))
        answers: dict[int, Any] = {}
        for (shipment, numbers), value in zip(self._under_way, arrived, strict=True):
            answers.update(zip(numbers, shipment.unpack(value), strict=True))
        return answers

    def _ship(self, alike: dict[int, Transfer]) -> Shipment:
        gpu = any(self._work[number][0].on_gpu for number in alike)
        return self._shipper.ship([*alike.values()], gpu)
