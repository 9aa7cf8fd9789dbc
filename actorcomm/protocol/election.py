"""When a node stands to end an epoch, and whom it waits for. `paxos` has the voting itself."""

from collections.abc import Callable, Collection

from actorcomm.protocol.epochs import Ballot, Epoch, Prepare, Promise, Propose
from actorcomm.protocol.paxos import Candidacy, Voter
from actorcomm.protocol.watch import Watch

TURN_S = 0.05  # Candidates go in the order of their seats, this far apart.
MAX_TURNS = 10
GRACE_S = 0.15  # for a word that is on its way
# A backed candidate may have a whole timeout to wait for the silent, and a rival would start that
# wait again. So none stands, or is heard, for this share of a timeout after each of its words.
DEFERENCE = 0.3
HEAD_START = 0.2  # of a timeout, that a rival who has outbid this node gets to find its backers
REPRIEVE = 2  # timeouts
POLL = Prepare(Ballot())  # It gets an answer, and outbids nobody.

Draft = Callable[[Collection[int]], Epoch]  # from the nodes that have answered


class Election:
    patience = 2  # timeouts without a quorum, after a peer's own has run out

    def __init__(self, epoch: Epoch, me: int, watch: Watch) -> None:
        self._epoch, self._me, self._watch = epoch, me, watch
        self.candidacy: Candidacy | None = None
        self.trouble_s = 0.0  # for which a node that this one needs has seemed lost
        self._voter, self._highest = Voter(), Ballot()
        self._tries, self._pause_s = 0, 0.0
        self._loyal_s = 0.0  # for which it still sticks to a backed candidate
        self._present: set[int] = set()  # They have promised, and still answer.
        self._choices: dict[int, int] = {}  # the candidate that each node last said it had promised
        self._ripe_s = 0.0  # for which enough have answered, and no more

    @property
    def is_hopeless(self) -> bool:
        """Too many are certainly dead for a quorum ever to be found.

        A node that has left can be found closed before its decision to leave has arrived.
        """
        living = set(self._epoch.nodes) - self._watch.gone
        return self.trouble_s > GRACE_S and not self._epoch.is_quorum(living)

    @property
    def is_overdue(self) -> bool:
        """One that has found a quorum again at the last moment gets the time to use it."""
        in_touch = {self._me, *filter(self._watch.is_in_touch, self._epoch.nodes)}
        timeouts = self.patience + (REPRIEVE if self._is_enough_to_back(in_touch) else 0)
        return self.trouble_s > timeouts * self._watch.timeout

    @property
    def is_won(self) -> bool:
        return self.candidacy is not None and self._epoch.is_quorum(self.candidacy.accepters)

    @property
    def is_called_for(self) -> bool:
        """Though no node is to come or go."""
        return False

    def tick(self, seconds: float, is_troubled: bool) -> None:
        self.trouble_s = self.trouble_s + seconds if is_troubled else 0.0
        self._pause_s = max(0.0, self._pause_s - seconds)
        self._loyal_s = max(0.0, self._loyal_s - seconds)
        self._ripe_s += seconds

    def answer(self, word: Prepare | Propose) -> Promise:
        # Candidates that cannot hear each other would outbid each other here without end.
        if self._loyal_s and isinstance(word, Prepare) and not word.is_backed:
            return self._voter.promise
        if word.ballot > self._highest:
            self._yield_to(word.ballot)
        if isinstance(word, Prepare) and word.is_backed and word.ballot == self._highest:
            self._loyal_s = DEFERENCE * self._watch.timeout
            self._pause_s = max(self._pause_s, self._loyal_s)
        return self._vote(word)

    def hear(self, node: int, promise: Promise) -> None:
        self._choices[node] = promise.promised.node
        if promise.promised > self._highest:
            self._yield_to(promise.promised)
        elif self.candidacy is not None:
            self.candidacy.hear(node, promise)

    def stand(self, is_troubled: bool, draft: Draft) -> bool:
        """Get as far as can be got now. True if the candidacy has a new word to send."""
        is_new = self.candidacy is None
        if self.candidacy is None:
            if self._pause_s or (is_troubled and self.trouble_s < TURN_S * self._turn()):
                return False
            self._highest = Ballot(self._highest.round + 1, self._me)
            self.candidacy, self._tries, self._ripe_s = Candidacy(self._highest), self._tries + 1, 0
            self.candidacy.hear(self._me, self._vote(self.candidacy.word))
        candidacy = self.candidacy
        present = {self._me, *filter(self._watch.is_in_touch, candidacy.promises)}
        self._ripe_s *= present <= self._present  # More may be about to follow a new one.
        self._present = present
        if candidacy.proposal is None and self._has_enough(present):
            candidacy.proposal, is_new = candidacy.inherited() or draft(present), True
            candidacy.hear(self._me, self._vote(candidacy.word))
        if not candidacy.is_backed and self._is_enough_to_back(present):
            candidacy.is_backed = is_new = True
        if candidacy.is_backed and candidacy.proposal is None:
            self._loyal_s = DEFERENCE * self._watch.timeout
        return is_new

    def word_for(self, node: int, candidacy: Candidacy) -> Prepare | Propose:
        """A node that sends but cannot hear must not outbid those that can."""
        if not self._watch.is_in_touch(node):
            return POLL
        # It may still stick to a rival that has since promised this one, and would then stand too.
        if candidacy.proposal is None and self._choices.get(node) in self._present - {self._me}:
            return Prepare(candidacy.ballot, is_backed=True)
        return candidacy.word

    def _vote(self, word: Prepare | Propose) -> Promise:
        return self._voter.answer(word)

    def _has_enough(self, present: Collection[int]) -> bool:
        missing = [node for node in self._epoch.nodes if node not in present]
        if not self._can_decide(present):
            self._ripe_s = 0.0
            return False
        is_due = self._ripe_s >= self._wait_s(missing) and all(map(self._watch.suspects, missing))
        are_dead = self._watch.gone.issuperset(missing) and not self._watch.has_erred
        return is_due or are_dead or not missing

    def _is_enough_to_back(self, present: Collection[int]) -> bool:
        return self._epoch.is_quorum(present) and self._can_decide(present)

    def _can_decide(self, present: Collection[int]) -> bool:
        return self._epoch.is_quorum(present)

    def _wait_s(self, missing: Collection[int]) -> float:
        """It may be this node's network that was away, and that does not come back to all at the
        same moment. So the rest get as long again as the others took."""
        return min(max(GRACE_S, self.trouble_s - self._ripe_s), self._watch.timeout / 2)

    def _yield_to(self, ballot: Ballot) -> None:
        self._highest, self.candidacy, self._loyal_s = ballot, None, 0.0
        # Longer each time, so that one of two rivals gets through.
        self._pause_s = TURN_S * (2 + self._turn()) * (1 + self._tries)
        self._pause_s += HEAD_START * self._watch.timeout

    def _turn(self) -> int:
        earlier = self._epoch.nodes[: self._epoch.nodes.index(self._me)]
        return min(MAX_TURNS, sum(not self._watch.suspects(node) for node in earlier))
