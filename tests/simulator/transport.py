"""A `Transport` that never blocks: it returns None, and has its channel driven again later.

It commits when the real ones do. In shared memory that is once all data is there. Over links it is
after a closing barrier, or straight after the greeting if nothing was to be moved.
"""

from collections import defaultdict

import numpy as np

from actorcomm.arrays.loops import DONE, STALLED
from actorcomm.protocol.messages import Progress
from actorcomm.schedules.pattern import CLAIM_BYTES, Kind
from actorcomm.transports.base import TEXT_AT, Exchange, Move, Outcome
from tests.simulator.network import PAYLOAD
from tests.simulator.promises import ALL_OR_NOTHING, require

GREETING, DATA, CLOSING = range(3)


class Medium:
    """The memory or the links that go by one name."""

    def __init__(self):
        self.ends, self.broken = {}, set()  # The second has pairs of ranks.
        self.posts = defaultdict(dict)  # by exchange and phase, then by place


class ModelTransport:
    def __init__(self, rank, seating):
        self._rank, self._world, self._place = rank, rank.world, seating.place
        self._size, self._channel = len(seating.ranks), rank.channel_of(seating)
        self.is_local = len(set(seating.nodes)) == 1 and self._world.shares_memory
        self._medium = self._world.media[seating.view, seating.name]
        self._medium.ends[self._place] = self
        self._arrived, self._committed, self._is_halted, self._has_moved = set(), 0, False, False
        self._clear()

    def _clear(self):
        self.in_progress, self._phase = False, GREETING
        self._exchange = self._move = self._result = None

    def bind(self, header, pattern):
        def attempt(target, *sources):
            move = Move(pattern, target, sources, None, False)
            return STALLED if self.attempt(Exchange(header, move, None)) is None else DONE

        return attempt

    def attempt(self, exchange):
        self._greet(exchange)
        is_done = self._advance() and self._move.pattern.brief and not self._is_halted
        return self._commit() if is_done else None

    def complete(self, exchange):
        if not self.in_progress:
            self._greet(exchange)
        elif self._exchange.plan is None:  # A worker takes over from a bound attempt.
            self._exchange, self._move = exchange, self._move and exchange.move
        return self._commit() if self._advance() and not self._is_halted else None

    def halt(self):
        self._is_halted = True

    def progress(self):
        return Progress(self._committed, self._committed + (self._result is not None))

    def roll_forward(self):
        expected = self._exchange and self._exchange.move
        if self.in_progress and self.is_local:
            self._advance()
        elif self._move is None and expected and not expected.pattern.longest:
            self._move, self._result = expected, []
        require(
            self._result is not None, ALL_OR_NOTHING, "{} must commit what it lacks", self._rank
        )
        self._world.seen["rolled forward"] += 1
        return self._commit()

    def absent(self):
        if not self.in_progress:
            return []
        if self.is_local:
            return [place for place in range(self._size) if place not in self._posts(self._phase)]
        has_moved, self._has_moved = self._has_moved, False
        return [] if has_moved else [place for place in range(self._size) if place != self._place]

    def severed(self):
        return [place for place, end in self._medium.ends.items() if self._is_severed_from(end)]

    def _is_severed_from(self, end):
        rank, peer = self._rank, end._rank
        if peer.node is rank.node:
            return False
        is_closed = peer.is_dead and not peer.node.is_unplugged
        return is_closed or self._is_broken(rank, peer)

    def _is_broken(self, rank, peer):
        return peer in rank.bad_links or (rank, peer) in self._medium.broken

    def release(self):
        pass

    def _greet(self, exchange):
        self.in_progress, self._exchange = True, exchange
        self._post(GREETING, exchange.move, exchange.header)
        self._world.moment("greets", self._rank)

    def _advance(self):
        """True if it may commit."""
        if self._move is None and not (self._is_complete() and self._plan()):
            return False
        if self._result is None:
            pattern = self._move.pattern
            if not self._is_complete():
                return False
            self._result = _blocks(pattern, self._place, self._posts(self._phase), self._size)
            if self._move.private:
                self._write()
            if not self.is_local and (pattern.longest or self._phase == DATA):
                self._post(CLOSING, None)
                self._world.moment("holds", self._rank)
        return self._is_complete()

    def _plan(self):
        exchange, posts = self._exchange, self._posts(GREETING)
        headers = [posts[place][0] for place in range(self._size)]
        if exchange.move and len({header[:CLAIM_BYTES] for header in headers}) == 1:
            self._move = exchange.move
        elif exchange.plan is not None:
            self._move = exchange.plan(tuple([header[TEXT_AT:] for header in headers]))
            if self._move.pattern.longest or not self.is_local:
                self._post(DATA, self._move)
        return self._move is not None

    def _commit(self):
        move = self._move
        self._write()
        self._committed += 1
        self._clear()
        self._world.moment("commits", self._rank)
        return Outcome(move, 0, "model")

    def _write(self):
        for start, data in self._result:
            memoryview(self._move.target).cast("B")[start : start + len(data)] = data

    def _posts(self, phase):
        return self._medium.posts[self._committed, phase]

    def _is_complete(self):
        if self.is_local or self._size == 1:
            return len(self._posts(self._phase)) >= self._size
        return (self._committed, self._phase) in self._arrived

    def _post(self, phase, move, header=b""):
        world, posts = self._world, self._posts(phase)
        self._phase, self._has_moved = phase, True
        posts[self._place] = header, move and [source.tobytes() for source in move.sources]
        if len(posts) >= self._size > 1:
            for end in self._medium.ends.values():
                if end is not self or not self.is_local:
                    delay = world.lag(world.thread_s if self.is_local else world.payload_s)
                    end._rank.after(delay, end._arrive, (self._committed, phase))

    def _arrive(self, key):
        rank, network = self._rank, self._world.network
        for end in () if self.is_local else self._medium.ends.values():
            if end._rank.is_dead and self._world.rng.random() < 0.5:
                return  # Its last bytes never left.
            if self._is_broken(rank, end._rank):
                return
            if network.is_cut(PAYLOAD, end._rank.node, rank.node):
                network.hold_up(rank, self._arrive, key)
                return
        self._arrived.add(key)
        self._has_moved = True
        if self.in_progress and not self._is_halted:
            self._channel.drive()


def _blocks(pattern, me, posts, size):
    """What goes where in this member's target."""
    if not pattern.nbytes:
        return []
    sources = [posts[place][1] for place in range(size)]
    if pattern.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
        rows = np.frombuffer(b"".join([each[0] for each in sources]), pattern.dtype)
        total = np.add.reduce(rows.reshape(size, -1)).tobytes()
        share = me * (pattern.kind is Kind.REDUCE_SCATTER)
        own = total[pattern.starts[share] :][: pattern.counts[share]]
        return [(0, own)] if own else []
    part = me * (pattern.kind is Kind.ALL_TO_ALL)
    return [
        (pattern.starts[place], sources[place][part][:count])
        for place, count in enumerate(pattern.counts)
        if count and (pattern.keeps_own or place != me)
    ]
