"""How an epoch ends in a job that has an arbiter, which is a register outside its nodes.

All nodes together still decide by Paxos, so they can admit one or let one leave while the arbiter
is away. Any fewer must have the arbiter, which takes the first epoch of each number.

To play the arbiter, give the job `NodeTerms(arbiter=True)`, and start with `standing` as the
founder's epoch. For each `Offer` among a replica's effects, do this in one step:

    if offer.replaces(standing):
        standing = offer.epoch

Then pass `replica.arbitrated(offer, standing)`. Offers and answers may be lost, late or repeated.
`standing` may become None, as when a server loses its data, but not twice in the life of one offer
or answer. It must never go back to an earlier epoch.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from actorcomm.protocol.election import Draft, Election
from actorcomm.protocol.epochs import Epoch, Prepare, Promise, Propose
from actorcomm.protocol.paxos import Candidacy
from actorcomm.protocol.watch import Watch

CHECK_S = 1.0  # The first node sees to it this often that the arbiter has the present epoch.


class Offer(NamedTuple):
    """Of the present epoch, which also asks for news, or of a draft for the next."""

    epoch: Epoch
    restores: bool = False

    def replaces(self, standing: Epoch | None) -> bool:
        """An empty arbiter may have forgotten a decision, so it makes none."""
        return self.restores if standing is None else standing.number < self.epoch.number


class Arbitration(Election):
    """`staying` gives the nodes that the job has not dismissed."""

    patience = 3  # One more, since a smaller side waits for a larger one.

    def __init__(
        self, epoch: Epoch, me: int, watch: Watch, staying: Callable[[], Collection[int]]
    ) -> None:
        super().__init__(epoch, me, watch)
        self._staying, self._leads = staying, me == epoch.nodes[0]
        self._is_empty = False  # at its last answer
        self._has_answered = self._began_empty = self._is_viable = False  # in this candidacy
        self._offered: Epoch | None = None  # It may have been taken, so no other gets this vote.
        self._is_due, self._quiet_s = self._leads, 0.0

    @property
    def is_hopeless(self) -> bool:
        return self._is_empty and bool(self._watch.gone)

    @property
    def is_won(self) -> bool:
        return self.candidacy is not None and self._are_all(self.candidacy.accepters)

    @property
    def is_called_for(self) -> bool:
        return self._leads and self._is_empty

    def tick(self, seconds: float, is_troubled: bool) -> None:
        super().tick(seconds, is_troubled)
        self._quiet_s += seconds

    def hear_arbiter(self, is_empty: bool) -> None:
        self._is_empty, self._has_answered = is_empty, not is_empty

    def stand(self, is_troubled: bool, draft: Draft) -> bool:
        if self.candidacy is None:
            self._has_answered, self._began_empty = False, self._is_empty
        has_news = super().stand(is_troubled, draft)
        self._is_due |= has_news
        present = self._present if self.candidacy else set()
        was_viable, self._is_viable = self._is_viable, len(present) > 1 and self._has_answered
        has_news |= self._is_viable and not was_viable
        if self.candidacy and self.candidacy.proposal and self._has_answered and not self._offered:
            self._offered, self._is_due = self.candidacy.proposal, True
        return has_news

    def word_for(self, node: int, candidacy: Candidacy) -> Prepare | Propose:
        """A smaller side needs its rivals to defer too. Those that it cannot hear must not."""
        if candidacy.proposal is None and self._is_viable and node in self._present:
            return Prepare(candidacy.ballot, is_backed=True)
        return super().word_for(node, candidacy)

    def take_offer(self, beats: bool) -> Offer | None:
        if self.candidacy and self.candidacy.proposal and self.is_won:
            # All were still in this epoch after the arbiter was emptied, so it forgot nothing.
            return Offer(self.candidacy.proposal, restores=True) if self._began_empty else None
        is_checked = self._leads and self._quiet_s >= CHECK_S
        if not (self._is_due or is_checked or (beats and (self.candidacy or self._offered))):
            return None
        self._is_due, self._quiet_s = False, 0.0
        return Offer(self._offered or self._epoch)

    def _vote(self, word: Prepare | Propose) -> Promise:
        is_barred = isinstance(word, Propose) and self._offered not in (None, word.epoch)
        return super()._vote(Prepare(word.ballot) if is_barred else word)

    def _can_decide(self, present: Collection[int]) -> bool:
        """A draft seals the log, so none is made before the arbiter has shown that it is there."""
        has_future = any(node in self._staying() for node in present)
        return self._are_all(present) or (self._has_answered and has_future)

    def _wait_s(self, missing: Collection[int]) -> float:
        """A side that may be the larger gets there first. It is slower without the first node."""
        if not self._epoch.is_quorum(set(missing) - self._watch.gone):
            return super()._wait_s(missing)
        return super()._wait_s(missing) + self._watch.timeout * (1.5 if self._leads else 0.5)

    def _are_all(self, nodes: Collection[int]) -> bool:
        return len(nodes) == len(self._epoch.seats)
