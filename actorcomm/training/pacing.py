"""Puts what balancing and tuning decide to use, and logs it."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from actorcomm.compression.codec import Codec
from actorcomm.rank.communicator import Communicator
from actorcomm.training import memory
from actorcomm.training.balance import Balancer
from actorcomm.training.batches import Dealer, Shares
from actorcomm.training.options import Options
from actorcomm.training.sizing import Sizer
from actorcomm.training.tally import Tally
from actorcomm.training.tuning import Progress, Search

log = logging.getLogger("actorcomm")

Teams = Callable[[], Sequence[int]]  # the ranks that are dealt to


class Pacer:
    def __init__(
        self, comm: Communicator, options: Options, smallest_batch: int, teams: Teams
    ) -> None:
        self._comm, self._options, self._teams = comm, options, teams
        self.may_back_off = not options.reproducible
        self._even = Dealer(options.micro_batch, smallest_batch)
        self._balancer = Balancer() if options.balance else None
        self._search = None if options.tune is None else Search(options.tune)
        self._sizer = Sizer(None if options.micro_batch else options.tune)
        self._utilisation = 0.0  # the most that was seen in this step
        self.last_step_s: float | None = None  # None in this process's first, which is slow

    @property
    def codec(self) -> Codec | None:
        codec = self._options.codec
        return codec if self._search is None else self._search.setting("codec", codec)

    @property
    def bucket_bytes(self) -> int:
        size = self._options.bucket_bytes
        return size if self._search is None else int(self._search.setting("bucket_bytes", size))

    @property
    def limit(self) -> int | None:
        """Of this rank's micro-batches. Balancing must not make them larger than they would be."""
        if self._sizer.limit is None and self._balancer and not self._options.micro_batch:
            return self.even_share
        return self._sizer.limit

    @property
    def even_share(self) -> int:
        return -(-self._options.global_batch // max(1, len(self._teams())))

    @property
    def last_dealer(self) -> Dealer:
        speeds = {} if self._balancer is None else self._balancer.speeds
        return dataclasses.replace(self._even, speeds=speeds)

    def dealer(self, step: int) -> Dealer:
        if self._balancer is None:
            return self._even
        batch, members = range(self._options.global_batch), self._teams()
        before = self._balancer.speeds
        dealer = self._balancer.dealer(self._even, batch, members)
        if dealer.speeds != before and self._is_leader:
            shares = {r: sum(map(len, each)) for r, each in dealer.deal(batch, members).items()}
            log.info("step %d: the ranks' shares are now %s", step, shares)
        return dealer

    def gauge(self, on_gpu: bool) -> None:
        """At the moment when a micro-batch holds most memory."""
        if self._sizer.wants_memory:
            self._utilisation = max(self._utilisation, memory.utilisation(on_gpu))

    def back_off(self, step: int, failed: range) -> bool:
        """False if no smaller micro-batch may be tried."""
        if not self.may_back_off or len(self._even.cut(failed, 1)) == 1:
            return False
        decision = self._sizer.back_off(len(failed))
        log.warning("step %d: rank %d %s", step, self._comm.rank, decision)
        return True

    def record(self, step: int, shares: Shares, tally: Tally) -> None:
        if self._balancer is None and self._search is None:
            return
        seconds, rank = tally.seconds_by_rank(), self._comm.rank
        if self._balancer is not None:
            self._balancer.record(shares, seconds)
        if self._search is not None and tally.last_step_s is not None:
            decision = self._search.record(tally.last_step_s, len(shares))
            if decision and self._is_leader:
                log.info("step %d: %s", step, decision)
        samples = sum(map(len, shares[rank])) if seconds.get(rank) else 0
        if decision := self._sizer.record(samples, seconds.get(rank, 0), self._utilisation):
            log.info("step %d: on rank %d, %s", step, rank, decision)
            memory.release(self._comm._engine.pool)  # Or a smaller size would not show.
        self._utilisation = 0.0

    def export(self) -> dict[str, Any]:
        """What all ranks have in common."""
        shared = {"balancer": self._balancer, "search": self._search and self._search.progress}
        return {name: dataclasses.asdict(each) for name, each in shared.items() if each}

    def load(self, state: Mapping[str, Any]) -> None:
        if self._balancer is not None:
            self._balancer = Balancer(**state["balancer"])
        if self._search is not None:
            self._search.progress = Progress(**state["search"])

    @property
    def _is_leader(self) -> bool:
        return self._comm.rank == self._comm.leader
