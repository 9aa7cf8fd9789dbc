"""The communicator's side of a compressed all-reduce: it sends a bucket as the next is encoded."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import Array, by_name
from actorcomm.arrays.launch import working_on
from actorcomm.comm import exchanges
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Steps
from actorcomm.comm.reductions import reduction_of
from actorcomm.compression.actor import Work
from actorcomm.compression.attempt import PIECE_VALUES, Attempt, Tensor
from actorcomm.compression.bucket import Bucket
from actorcomm.compression.codec import Codec
from actorcomm.compression.history import agree_on_history
from actorcomm.compression.piece import Seat
from actorcomm.compression.shipments import Shipper
from actorcomm.compression.stats import Ledger

BUCKETS_AT_ONCE = 2
# A bucket should take several times as long to encode as an exchange's latency.
VALUES_PER_SECOND_OF_LATENCY = 2e9
HANDOFF_S = 300e-6  # to the compressor and back
PROBE_VALUES = 1 << 20

Ask = Callable[[Work], Operation[Any]]
Answer = Callable[[], Any]  # waits for it


class Pipeline(NamedTuple):
    ask: Ask
    ledger: Ledger
    codec: Codec
    tensors: Sequence[Tensor]
    signature: str
    algorithm: str

    def run(self, scale: float, divisor: int, party: Party) -> Steps:
        """Returns the flat sums of `scale * values + residual`, over `divisor`."""
        memories = [tensor.slot.memory for tensor in self.tensors]
        if self.codec._needs_history:
            memories = yield from agree_on_history(memories, self.signature, party)
        latency_s = 0.0 if party.is_local else party.planner.exchange_s
        bucket_values = max(PIECE_VALUES, int(latency_s * VALUES_PER_SECOND_OF_LATENCY))
        seat = Seat(party.place, len(party.ranks), divisor)
        if self.codec._needs_links and has_links(party):
            seat = self._with_costs(seat, party, bucket_values)
        shipper = Shipper(self.signature, self.algorithm, party.place, party.pool)
        arguments = self.codec, self.tensors, memories, scale, seat, shipper, bucket_values
        attempt = Attempt(*arguments)
        if not attempt.buckets:
            yield exchanges.fixed(party, self.signature, exchanges.nothing_but(None))
        last_round = yield from self._send(attempt.buckets, party)
        return self._post(self._commit, attempt, last_round)()

    def _send(self, buckets: Sequence[Bucket], party: Party) -> Steps:
        """The order of the exchanges does not depend on who is quick, so all have the same.

        Returns the work that is left after the last one, which goes in one message with the commit.
        """
        waiting = deque(buckets)
        active: deque[tuple[Bucket, Answer]] = deque()
        ending: list[Answer] = []
        last_round: Callable[[], object] | None = None

        def start_another() -> None:
            if waiting:
                active.append((bucket := waiting.popleft(), self._post(bucket.advance)))

        for _ in range(BUCKETS_AT_ONCE):
            start_another()
        while active:
            bucket, answer = active.popleft()
            shipments, is_last = answer()
            arrived = []
            for shipment in shipments:
                arrived.append((yield from shipment.travel(party)))
            if is_last and not (active or waiting):
                last_round = partial(bucket.advance, arrived)
            elif is_last:
                start_another()
                ending.append(self._post(bucket.advance, arrived))
            else:
                active.append((bucket, self._post(bucket.advance, arrived)))
        for answer in ending:
            answer()
        return last_round

    def _commit(self, attempt: Attempt, last_round: Callable[[], object] | None) -> list[Array]:
        if last_round is not None:
            last_round()
        results, stats = attempt.commit()
        self.ledger.add(str(self.codec), stats)
        return results

    def _post(self, job: Callable[..., object], *arguments: object) -> Answer:
        work = Work(partial(_beside, [tensor.values for tensor in self.tensors], job, *arguments))
        asked = self.ask(work)

        def answer() -> Any:
            asked.wait()
            return work.result()

        return answer

    def _with_costs(self, seat: Seat, party: Party, bucket_values: int) -> Seat:
        planner = party.planner
        probe = reduction_of("sum", by_name("float32"), (PROBE_VALUES,), "auto").pattern
        byte_s = (planner.predict(probe)[1] - planner.exchange_s) / probe.nbytes
        values = max(1, min(bucket_values, sum(tensor.values.size for tensor in self.tensors)))
        return seat._replace(byte_s=byte_s, round_s=(planner.exchange_s + HANDOFF_S) / values)


def has_links(party: Party) -> bool:
    return len(party.ranks) > 1 and not party.is_local


def _beside(arrays: Sequence[Array], job: Callable[..., object], *arguments: object) -> object:
    with working_on(arrays):
        return job(*arguments)
