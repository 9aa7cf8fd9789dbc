"""One node's part in the job's agreement: it keeps the log in step with its peers', and has the
epoch ended when one of them is lost, has left, or wants to join."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from actorcomm.protocol import snapshot
from actorcomm.protocol.arbitration import Arbitration, Offer
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.election import POLL, Election
from actorcomm.protocol.epochs import (
    Ack,
    Append,
    Application,
    Decided,
    Entry,
    Envelope,
    Epoch,
    Handover,
    Prepare,
    Promise,
    Propose,
    Seat,
    Submit,
    Word,
)
from actorcomm.protocol.events import Event, Joining, Lost
from actorcomm.protocol.joining import FOUNDER, Address
from actorcomm.protocol.journal import Journal, Settled
from actorcomm.protocol.orders import End, Order
from actorcomm.protocol.watch import Watch

BEATS_PER_TIMEOUT = 10

Fate = Literal["member", "no quorum", "evicted", "ended"]


class Post(NamedTuple):
    to: Seat
    envelope: Envelope


Effect = Post | Offer | Order


class Replica:
    """After each call, `take_effects` gives what is to be done, and `fate` may have changed.

    One with no quorum may still regain it, or learn that it is evicted.
    """

    def __init__(self, seat: Seat, epoch: Epoch, settled: Settled) -> None:
        self.seat, self.epoch = seat, epoch
        self.fate: Fate = "member"
        self._journal = Journal(seat.node, settled)
        self._effects: list[Effect] = []
        self._applicants: dict[str, tuple[Address, Joining]] = {}
        self._end: End | None = None
        self._since_beat = 0.0
        self._begin_epoch(())

    def _begin_epoch(self, gone: Iterable[int]) -> None:
        settled = self._journal.settled
        self._watch = Watch(self.coordinator.node_timeout, gone)
        self._election = (
            Arbitration(self.epoch, self.seat.node, self._watch, lambda: self.coordinator.nodes)
            if self.coordinator.terms.arbiter
            else Election(self.epoch, self.seat.node, self._watch)
        )
        self._acks = {seat.node: Ack(settled.applied, settled.applied) for seat in self._others()}
        self._sent = dict.fromkeys(self._acks, (settled.applied, -1))  # length, and committed
        self._submitted, self._owes_ack, self._is_polled = 0, not self.leads, False
        self._unwelcomed = set(settled.first_orders) - {self.seat.node}
        self._first_applied = settled.applied
        self._handover: Handover | None = None
        self._leader_has_quorum = True
        for seat in self.epoch.seats:
            self._applicants.pop(seat.token, None)

    @classmethod
    def found(
        cls,
        token: str,
        address: Address,
        joining: Joining,
        coordinator: Coordinator,
    ) -> Self:
        seat = Seat(FOUNDER, token, address)
        replica = cls(seat, Epoch(0, (seat,), FOUNDER + 1), Settled(coordinator))
        replica.submit(joining)
        return replica

    @classmethod
    def join(cls, token: str, handover: Handover) -> Self:
        [seat] = (seat for seat in handover.epoch.seats if seat.token == token)
        replica = cls(seat, handover.epoch, snapshot.decode(handover.state))
        replica._journal.orders += replica._journal.settled.first_orders[seat.node]
        return replica

    @property
    def coordinator(self) -> Coordinator:
        return self._journal.settled.coordinator

    @property
    def leads(self) -> bool:
        return self.epoch.seats[:1] == (self.seat,)  # The last to leave leaves no seat.

    @property
    def is_hopeless(self) -> bool:
        return self._election.is_hopeless

    def submit(self, event: Event) -> None:
        self._journal.add_own(event)

    def admit(self, application: Application) -> str | None:
        """A node asks to join, until it gets a `Handover`. Returns why it may not."""
        token, address, joining = application.token, application.address, application.joining
        if any(seat.token == token for seat in self.epoch.seats):
            return None
        if (objection := self.coordinator.objection(joining)) is not None:
            return objection
        if application.was_called_back:
            self._applicants[token] = address, joining
        else:  # With a seat, one that cannot be reached would hold up the log for a timeout.
            self._post(Seat(self.epoch.next_node, token, address), POLL)
        return None

    def refused(self, token: str) -> None:
        """Its gate is closed, or is another's by now."""
        self._watch.gone.update(seat.node for seat in self._others() if seat.token == token)

    def hear(self, envelope: Envelope) -> None:
        number, sender, word = envelope.epoch, envelope.sender, envelope.word
        if envelope.to != self.seat.token or self.fate in ("evicted", "ended"):
            return
        if isinstance(word, Decided | Handover):
            self._learn(word.epoch)
        elif number < self.epoch.number:
            self._post(sender, Decided(self.epoch))
        elif number > self.epoch.number:  # Its answer will say what this node has missed.
            self._post(sender, self._ack())
        else:
            self._unwelcomed.discard(sender.node)
            self._watch.find_alive(sender.node)
            self._hear(sender, word)

    def arbitrated(self, offer: Offer, standing: Epoch | None) -> None:
        """The arbiter's answer: what it holds after that offer."""
        if self.fate in ("evicted", "ended") or not isinstance(self._election, Arbitration):
            return
        if standing is not None and standing.number == self.epoch.number + 1:
            self._announce(standing)
        elif standing is not None and standing.number > self.epoch.number:
            self._learn(standing)  # Only those that answer get a seat, so this node has none.
        elif offer.epoch.number >= self.epoch.number:
            self._election.hear_arbiter(is_empty=standing is None)

    def _learn(self, epoch: Epoch) -> None:
        if epoch.number <= self.epoch.number or self.fate in ("evicted", "ended"):
            return
        before, journal = self.epoch, self._journal
        if epoch.number == before.number + 1:
            journal.end(epoch, [node for node in epoch.nodes if node not in before.nodes])
        self.epoch = epoch
        if self.seat in epoch.seats:
            self.fate = "member"
            self._begin_epoch(self._watch.gone.intersection(epoch.nodes))
            return
        # Its ranks are lost to the job, so only its dismissal still holds.
        journal.orders = [order for order in journal.orders if isinstance(order, End)]
        self.fate = "ended" if journal.orders or self._end else "evicted"

    def _announce(self, epoch: Epoch) -> None:
        """Learn an epoch, and tell all that it concerns."""
        if epoch.number > self.epoch.number:
            earlier = self._others()
            self._learn(epoch)
            for seat in dict.fromkeys([*earlier, *self._others()]):
                self._post(seat, Decided(epoch))

    def tick(self, seconds: float) -> None:
        self._watch.timeout = self.coordinator.node_timeout
        self._watch.tick(seconds, self._acks if self._election.candidacy else self._needed())
        self._election.tick(seconds, self._is_troubled())
        self._since_beat += seconds
        if self.fate == "member" and self._election.is_overdue:
            self.fate = "no quorum"

    def take_effects(self) -> list[Effect]:
        beats = self._since_beat >= self.coordinator.node_timeout / BEATS_PER_TIMEOUT
        self._since_beat *= not beats
        number = -1
        while self.fate in ("member", "no quorum") and number != self.epoch.number:
            number = self.epoch.number
            self._lead(beats) if self.leads else self._follow(beats)
            self._stand(beats)
        self._pass_orders_on()
        effects, self._effects = self._effects, []
        return effects

    def _hear(self, sender: Seat, word: Word) -> None:
        # Only an answer, or what a leader sends to those that answer, shows that both ways work.
        is_answer = isinstance(word, Append | Ack | Promise)
        is_back_in_touch = is_answer and not self._watch.is_in_touch(sender.node)
        if is_answer:
            self._watch.hear(sender.node)
        match word:
            case Submit() if self.leads:
                self._journal.take(sender.node, word)
            case Append():
                self._journal.extend(word)
                self._owes_ack |= bool(word.entries) or not self.coordinator.nodes
                self._is_polled, self._leader_has_quorum = True, word.has_quorum
            case Ack(length, applied) if self.leads:
                last = self._acks[sender.node]
                self._acks[sender.node] = Ack(max(length, last.length), max(applied, last.applied))
            case Prepare() | Propose():
                self._post(sender, self._election.answer(word))
            case Promise():
                self._election.hear(sender.node, word)
        if is_back_in_touch and (candidacy := self._election.candidacy):
            self._post(sender, self._election.word_for(sender.node, candidacy))

    # The log.

    def _lead(self, beats: bool) -> None:
        journal = self._journal
        while True:
            if own := journal.own_from(0):
                journal.take(self.seat.node, own)
            applied = journal.settled.applied
            journal.commit(min([journal.length, *(ack.length for ack in self._acks.values())]))
            if journal.settled.applied == applied:
                break
        # Not its fate, which stays until the next epoch: those who take it back must not share it.
        has_quorum = not (self._election.is_overdue or self._election.is_hopeless)
        now = journal.length, applied
        for seat in self._others():
            sent = self._sent[seat.node]
            if (beats or sent != now) and not self._watch.suspects(seat.node):
                self._sent[seat.node] = now
                index = self._acks[seat.node].length if beats else sent[0]
                self._post(seat, journal.since(index, has_quorum))

    def _follow(self, beats: bool) -> None:
        leader = self.epoch.seats[0]
        if own := self._journal.own_from(0 if beats else self._submitted + 1):
            self._submitted = own.first_serial + len(own.events) - 1
            self._post(leader, own)
        if self._owes_ack or (beats and self._is_polled):
            self._owes_ack = self._is_polled = False
            self._post(leader, self._ack())

    def _ack(self) -> Ack:
        return Ack(self._journal.length, self._journal.settled.applied)

    def _pass_orders_on(self) -> None:
        """A node that is dismissed still votes, until the others no longer need it."""
        orders, self._journal.orders = self._journal.orders, []
        for order in orders:
            if isinstance(order, End):
                self._end = order
            else:
                self._effects.append(order)
        if self._end is not None and (self.fate != "member" or self._is_over()):
            self._effects.append(self._end)
            self._end, self.fate = None, "ended"

    def _is_over(self) -> bool:
        applied = self._journal.settled.applied
        unaware = [node for node, ack in self._acks.items() if ack.applied < applied]
        return not self.coordinator.nodes and (
            not self.leads or all(map(self._watch.suspects, unaware))
        )

    # The next epoch.

    def _needed(self) -> Iterable[int]:
        return self._acks if self.leads else self.epoch.nodes[:1]

    def _is_troubled(self) -> bool:
        return self._journal.is_sealed or any(map(self._watch.suspects, self._needed()))

    def _stand(self, beats: bool) -> None:
        election, staying, is_troubled = self._election, self.coordinator.nodes, self._is_troubled()
        if not is_troubled:  # A node may refuse a call before every tick, and be heard in between.
            election.trouble_s = 0.0
        has_leavers = self.leads and any(node not in staying for node in self.epoch.nodes)
        has_cause = is_troubled or self._applicants or has_leavers or election.is_called_for
        if not staying or not has_cause:
            election.candidacy, has_news = None, False
            self.fate = "member" if self._leader_has_quorum or not staying else "no quorum"
        else:
            self.fate = "no quorum" if election.is_hopeless else self.fate
            has_news = election.stand(is_troubled, self._draft)
        if staying and isinstance(election, Arbitration) and (offer := election.take_offer(beats)):
            self._effects.append(offer)
        if (candidacy := election.candidacy) is None:
            return
        if candidacy.proposal is not None and election.is_won:
            self._announce(candidacy.proposal)
        elif has_news or beats:
            for seat in self._others():
                self._post(seat, election.word_for(seat.node, candidacy))

    def _draft(self, present: Iterable[int]) -> Epoch:
        journal, epoch = self._journal, self.epoch
        journal.is_sealed = True
        staying = set(present).intersection(self.coordinator.nodes)
        seats = [seat for seat in epoch.seats if seat.node in staying]
        entries = [Entry(node, 0, Lost()) for node in epoch.nodes if node not in staying]
        for node, (token, (address, joining)) in enumerate(
            self._applicants.items(), epoch.next_node
        ):
            seats.append(Seat(node, token, address))
            entries.append(Entry(node, 0, joining))
        next_node, base = epoch.next_node + len(self._applicants), journal.settled.applied
        return Epoch(epoch.number + 1, tuple(seats), next_node, base, (*journal.tail, *entries))

    def _others(self) -> list[Seat]:
        return [seat for seat in self.epoch.seats if seat != self.seat]

    def _post(self, to: Seat, word: Word) -> None:
        words = [word]
        # Nothing commits without a new node, so the state is as it was when it was let in.
        if to.node in self._unwelcomed and self._journal.settled.applied == self._first_applied:
            self._handover = self._handover or Handover(
                self.epoch, snapshot.encode(self._journal.settled)
            )
            words.insert(0, self._handover)
        for each in words:
            self._effects.append(Post(to, Envelope(self.epoch.number, self.seat, to.token, each)))
