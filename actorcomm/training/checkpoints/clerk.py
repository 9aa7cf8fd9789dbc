"""One rank's work on its disk: in the background, one thing at a time, and without its peers."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from actorcomm import storage
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument
from actorcomm.rank.holdings import fetch
from actorcomm.rank.saving import IO_ERRORS, explain
from actorcomm.rank.tree import RankTree
from actorcomm.storage import Draft, Flat, Manifest, Marker
from actorcomm.training.checkpoints.ledger import Desk
from actorcomm.training.script import Waits, outcome

MAX_PAUSE_S = 1.0  # Peers that waited much longer for this rank would take it for stalled.


class Order(NamedTuple):
    """A checkpoint that is to be written."""

    name: str
    view: int
    step: int
    parts: Sequence[str]  # of all writers
    damaged: Collection[str]  # earlier ones, which do not count as kept


class Clerk:
    def __init__(self, tree: RankTree, folder: Path, keep: int | None) -> None:
        self.desk = Desk()  # as of the last `look`
        self._tree, self._errands, self._folder, self._keep = tree, tree.errands, folder, keep
        self._errand: Operation[Desk] | None = None

    def look(self) -> Desk:
        if (errand := self._errand) is None:
            return self.desk
        if errand.done():
            self._errand, was_given_up = None, not self.desk.is_busy
            try:
                finished = self._errands.collect(errand)
            except IO_ERRORS as error:
                finished = self.desk._replace(is_busy=False, problem=explain(error))
            self.desk = self.desk if was_given_up else finished
        elif self._errands.is_overdue(errand):
            limit = f"op_timeout, which is {self._errands.limit_s:g} s"
            self.desk = Desk(wrote=self.desk.wrote, problem=f"{self._folder} took over {limit}")
        return self.desk

    def pause(self) -> Waits[None]:
        """Until the work is done, but briefly."""
        if (errand := self._errand) is not None and self.desk.is_busy:
            wait = partial(self._errands.wait, errand, min(MAX_PAUSE_S, self._errands.limit_s / 4))
            yield from outcome(self._tree.perform("a checkpoint", wait))

    def survey(self, token: str) -> None:
        if self._errand is None:  # or else it is stuck, and its desk names no disk
            self._start(f"a look at {self._folder}", Desk(), partial(survey, self._folder, token))

    def write(self, order: Order, take_parts: Callable[[], dict[str, Flat]]) -> None:
        desk = Desk(disk=self.desk.disk, wrote=order.name)
        try:
            parts = take_parts()
        except (InvalidArgument, MemoryError) as error:
            self.desk = desk._replace(problem=explain(error))
            return

        def work() -> Desk:
            try:
                return desk._replace(has_published=_write(self._folder, order, parts, self._keep))
            finally:
                parts.clear()  # An error's traceback would keep them.

        self._start(f"the checkpoint of step {order.step} in {self._folder}", desk, work)

    def _start(self, name: str, desk: Desk, work: Callable[[], Desk]) -> None:
        self.desk, self._errand = desk._replace(is_busy=True), self._errands.start(name, work)


def survey(folder: Path, token: str) -> Desk:
    disk = Marker(folder, "disk", token).identify()
    return Desk(disk=disk, highest_number=storage.highest_number(folder))


def _write(folder: Path, order: Order, parts: dict[str, Flat], keep: int | None) -> bool:
    """True if this writer was the last on its disk, and has published."""
    draft = Draft.begin_or_join(folder, order.name)
    try:
        own = {part: draft.write(part, parts.pop(part), fetch) for part in list(parts)}
        if (seals := draft.hand_in(own, order.parts)) is None:
            return False
        draft.publish(Manifest(order.view, order.step, seals))
    except FileNotFoundError:  # Another writer has discarded it, and will say why.
        return False
    except IO_ERRORS:
        draft.discard()
        raise
    finally:
        draft.close()
    if keep is not None:
        storage.prune(folder, keep, order.damaged)
    return True
