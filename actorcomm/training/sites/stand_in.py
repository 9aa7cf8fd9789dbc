"""A thread that speaks for a site while the user's own is busy past a deadline."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Self

from actorcomm.actors.platform import this_thread
from actorcomm.comm.operation import Operation
from actorcomm.errors import Drained
from actorcomm.rank.tree import RankTree
from actorcomm.training.script import Waits, block_on, outcome


class StandIn:
    """Only one of the two threads speaks at a time: the user's waits for this one to end first."""

    def __init__(self, tree: RankTree, script: Callable[[Self], Waits[None]]) -> None:
        self._tree = tree
        self.has_stepped_in = False
        self._dismissal: Operation[None] = Operation("the end of a site's work")
        self._end: Operation[None] = Operation("a late site's rounds")
        self._dismissal._seen = self._end._seen = True
        this_thread.platform.start_thread("actorcomm stand-in", partial(self._live, script(self)))

    def waits_until(self, moment: float) -> Waits[bool]:
        """In its script. False if the user's thread is back by then, and the script must end."""
        yield from outcome(self._tree.perform("a round's deadline", partial(self._sleep, moment)))
        is_needed = not self._dismissal.done()
        self.has_stepped_in |= is_needed
        return is_needed

    def dismiss(self) -> Waits[None]:
        """In the user's thread. It raises what the script has raised."""
        self._dismissal._finish()
        yield from outcome(self._end)

    async def _sleep(self, moment: float) -> None:
        seconds = max(0, moment - this_thread.platform.now())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._dismissal._until_done(), seconds)

    def _live(self, script: Waits[None]) -> None:
        try:
            block_on(script)
        except (Exception, Drained) as error:
            self._end._finish(error=error)
        else:
            self._end._finish()
