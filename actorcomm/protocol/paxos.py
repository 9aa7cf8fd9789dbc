"""One round of Paxos, by which the nodes of an epoch decide on the next."""

from actorcomm.protocol.epochs import Ballot, Epoch, Prepare, Promise, Propose


class Voter:
    def __init__(self) -> None:
        self.promise = Promise(Ballot(), Ballot(), None)

    def answer(self, word: Prepare | Propose) -> Promise:
        if word.ballot >= self.promise.promised:
            if isinstance(word, Prepare):
                self.promise = Promise(word.ballot, self.promise.accepted, self.promise.epoch)
            else:
                self.promise = Promise(word.ballot, word.ballot, word.epoch)
        return self.promise


class Candidacy:
    """One ballot's way through its two phases."""

    def __init__(self, ballot: Ballot) -> None:
        self.ballot = ballot
        self.promises: dict[int, Promise] = {}
        self.proposal: Epoch | None = None
        self.is_backed = False

    @property
    def word(self) -> Prepare | Propose:
        if self.proposal is None:
            return Prepare(self.ballot, self.is_backed)
        return Propose(self.ballot, self.proposal)

    @property
    def accepters(self) -> list[int]:
        return [node for node, each in self.promises.items() if each.accepted == self.ballot]

    def hear(self, node: int, promise: Promise) -> None:
        earlier = self.promises.get(node)
        if promise.promised == self.ballot and not (earlier and earlier.accepted == self.ballot):
            self.promises[node] = promise

    def inherited(self) -> Epoch | None:
        """What may have been decided already, and so must be proposed again."""
        return max(self.promises.values(), key=lambda promise: promise.accepted).epoch
