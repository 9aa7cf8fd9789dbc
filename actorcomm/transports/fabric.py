"""A rank's cliques in one view, and the one thread that makes all calls to their library.

That thread may never come back, so nothing else waits on it for longer than a stated time.
"""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from actorcomm.errors import ActorcommError, describe_reason
from actorcomm.protocol.messages import Note, ToNode, Wedged
from actorcomm.protocol.turns import Turns
from actorcomm.transports.library import Clique, Halted, Library, LibraryChoice

log = logging.getLogger("actorcomm")

MAX_CLIQUES = 256  # in one view
MAX_NOTE_BYTES = 64 << 10
MAX_ABANDONED_THREADS = 8
OPEN_DEADLINE_S = 120.0
ABORT_DEADLINE_S = 20.0
RETURN_PATIENCE_S = 1.0  # after a halt, for a call to come back before its thread is abandoned
FAILURE_GRACE_S = 10.0  # for the news of a death, which a library's error can be ahead of
REMINDER_S = 1.0

Ranks = tuple[int, ...]


class _Call(msgspec.Struct):
    library: Library
    ranks: Ranks
    place: int
    work: Callable[[Clique], None]
    has_begun: bool = False
    is_done: bool = False
    error: BaseException | None = None


@dataclass(frozen=True, slots=True)
class _Meeting:
    ranks: Ranks
    place: int
    halted: threading.Event
    fabric: "Fabric" = field(repr=False)

    def post(self, key: str, value: bytes) -> None:
        if len(value) > MAX_NOTE_BYTES:
            raise ActorcommError(f"a library's note has {len(value):,} bytes, which is too many")
        self.fabric._tell_node(Note(self.fabric.view, self.ranks, key, bytes(value)))

    def fetch(self, key: str) -> bytes:
        return self.fabric._fetch(self.ranks, key)


class Fabric:
    """Any thread may use it. Groups with the same ranks share a clique."""

    def __init__(self, view: int, choice: LibraryChoice, tell_node: Callable[[ToNode], None]):
        self.view, self.choice, self._tell_node = view, choice, tell_node
        self.carries_all = choice.carries_all
        self.issuer: threading.Thread | None = None
        self.is_clear = threading.Event()  # once halted, and all that can be aborted is
        self._halted, self._changed = threading.Event(), threading.Condition()
        self._turns = Turns()
        self._call: _Call | None = None
        self._cliques: dict[Ranks, Clique] = {}
        self._notes: dict[tuple[Ranks, str], bytes] = {}
        self._is_abandoned = False

    @contextlib.contextmanager
    def queueing(self, group: str) -> Iterator[int]:
        """Once all members have arrived. It gives this member's stamp, and `run` may follow."""
        with self._changed:
            stamp = self._turns.propose(group)
        try:
            yield stamp
        finally:
            with self._changed:
                self._turns.end(group)
                self._changed.notify_all()

    def run(
        self,
        group: str,
        highest_stamp: int,
        library: Library,
        ranks: Ranks,
        place: int,
        work: Callable[[Clique], None],
    ) -> bool:
        """Have the work done in its turn. False once halted, and then its targets hold garbage."""
        call, halted = _Call(library, ranks, place, work), self._halted.is_set
        with self._changed:
            self._turns.decide(group, highest_stamp)
            self._changed.notify_all()
            self._changed.wait_for(lambda: halted() or self._turns.is_next(group))
            if halted():
                return False
            self._hand_over(call)
            limit = OPEN_DEADLINE_S
            while not self._changed.wait_for(lambda: halted() or call.is_done, limit):
                if ranks not in self._cliques:
                    cause = f"{library.name} did not connect in {OPEN_DEADLINE_S:g} s"
                    self._tell_node(Wedged(self.view, False, cause))
                    limit = REMINDER_S
        if call.error is not None and not self._halted.wait(FAILURE_GRACE_S):
            raise ActorcommError(
                f"{library.name} failed among ranks {ranks}, though none has died: "
                f"{describe_reason(call.error)}. Run `actorcomm doctor`, or use another transport."
            ) from call.error
        return not halted()

    def hear(self, note: Note) -> None:
        with self._changed:
            if note.view == self.view:
                self._notes[note.ranks, note.key] = note.value
                self._changed.notify_all()

    def halt(self) -> None:
        """It does not wait: the aborts run on threads of their own."""
        with self._changed:
            if self._halted.is_set():
                return
            self._halted.set()
            self._changed.notify_all()
        if self.issuer is None:
            self.is_clear.set()
        else:
            _start("actorcomm abort", self._abort_all)

    def _hand_over(self, call: _Call) -> None:
        if call.ranks not in self._cliques and len(self._cliques) >= MAX_CLIQUES:
            raise ActorcommError(
                f"this rank has {MAX_CLIQUES} {call.library.name} communicators, one for each list "
                "of ranks that it has exchanged with; use fewer different groups and peers"
            )
        self._call = call
        self.issuer = self.issuer or _start(f"actorcomm {call.library.name}", self._issue)
        self._changed.notify_all()

    def _issue(self) -> None:
        while self._issue_next():
            pass

    def _issue_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._halted.is_set() or self._call is not None)
            if (call := self._call) is None or self._halted.is_set():
                self._call = None
                self._changed.notify_all()
                return False
            call.has_begun, clique = True, self._cliques.get(call.ranks)
        try:
            if clique is None:
                clique = call.library.open(_Meeting(call.ranks, call.place, self._halted, self))
                with self._changed:
                    self._cliques[call.ranks] = clique
            if not self._halted.is_set():
                call.work(clique)
        except BaseException as error:
            call.error = error
        call.work = lambda _: None  # It holds a buffer, which the woken caller may want again.
        with self._changed:
            call.is_done, self._call, is_abandoned = True, None, self._is_abandoned
            self._changed.notify_all()
        if is_abandoned and (clique := self._cliques.pop(call.ranks, None)) is not None:
            _abort(clique)
        return True

    def _fetch(self, ranks: Ranks, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._halted.is_set() or (ranks, key) in self._notes)
            if self._halted.is_set():
                raise Halted
            return self._notes[ranks, key]

    def _abort_all(self) -> None:
        """An abort that overlaps a call can touch freed memory, so a busy clique is left alone."""
        with self._changed:
            self._changed.wait_for(lambda: self._call is None, RETURN_PATIENCE_S)
            busy = self._call.ranks if self._call and self._call.has_begun else None
            self._is_abandoned = busy is not None
            idle = [self._cliques.pop(ranks) for ranks in list(self._cliques) if ranks != busy]
        # All at once: one abort may wait for the GPU, on which another's kernel is stuck.
        for thread in [_start("actorcomm abort", _abort, clique) for clique in idle]:
            thread.join()
        self.is_clear.set()


class Fabrics:
    """A rank's fabrics, one view after another."""

    def __init__(self, choice: LibraryChoice, tell_node: Callable[[ToNode], None]) -> None:
        self._choice, self._tell_node = choice, tell_node
        self.current = Fabric(0, choice, tell_node)
        self._issuers: list[threading.Thread] = []

    def renew(self, view: int) -> None:
        self.current = Fabric(view, self._choice, self._tell_node)

    def await_aborts(self) -> None:
        """After a halt. If the library does not let go, the node ends this process."""
        fabric, name = self.current, self._choice.transport.replace("auto", "nccl")
        limits = itertools.chain([ABORT_DEADLINE_S], itertools.repeat(REMINDER_S))
        while not fabric.is_clear.wait(next(limits)):
            cause = f"{name} did not abort in {ABORT_DEADLINE_S:g} s"
            self._tell_node(Wedged(fabric.view, True, cause))
        if fabric.issuer is not None and fabric.issuer not in self._issuers:
            self._issuers = [*filter(threading.Thread.is_alive, self._issuers), fabric.issuer]
        while sum(map(threading.Thread.is_alive, self._issuers)) > MAX_ABANDONED_THREADS:
            cause = f"more than {MAX_ABANDONED_THREADS} of its calls to {name} never returned"
            self._tell_node(Wedged(fabric.view, True, cause))
            self._issuers[-1].join(REMINDER_S)

    def close(self) -> None:
        """Only once the node knows, since an abort may wait for the peers' own."""
        self.current.halt()
        if not self.current.is_clear.wait(ABORT_DEADLINE_S):
            log.warning("left the job with an abort still running after %g s", ABORT_DEADLINE_S)


def _start(name: str, body: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=body, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _abort(clique: Clique) -> None:
    try:
        clique.abort()
    except Exception as error:  # If the device is broken, the next call says so.
        log.warning("an abort failed: %s", describe_reason(error))
