"""Takes a rank's channels and its post through view changes together.

The engine belongs to the rank's supervisor, so that a restarted communicator finds all as it was.
"""

import copy
import itertools
import threading
from collections.abc import Callable
from typing import Any

from actorcomm.arrays.pool import BufferPool
from actorcomm.cluster.heartbeat import Wait
from actorcomm.comm.channel import Channel
from actorcomm.comm.downtime import Downtime
from actorcomm.comm.operation import Operation
from actorcomm.comm.post import Post
from actorcomm.comm.sequencer import Wiring
from actorcomm.comm.standing import Standing
from actorcomm.errors import ActorcommError, InvalidArgument
from actorcomm.protocol.messages import FREIGHT, JOB, Group, Install, Progress, View
from actorcomm.schedules.network import LinkHistory
from actorcomm.transports.courier import Courier, Mailroom

MAX_GROUPS = 1024  # open, or closed since the last view change


class Engine:
    def __init__(
        self,
        standing: Standing,
        wiring: Wiring,
        open_courier: Callable[[Mailroom, BufferPool], Courier | None],
        op_timeout: float,
    ) -> None:
        """Build it on the rank's loop."""
        self.standing, self.wiring, self.pool = standing, wiring, BufferPool()
        self.job = Channel(JOB, standing, self.pool, wiring)
        self.post = Post(
            standing, wiring, lambda post: open_courier(post, self.pool), self._freight, op_timeout
        )
        self.waiting_doors: tuple[str, ...] = ()
        self.expects_newcomer = False
        self._downtime = Downtime(standing, wiring.tell_node, wiring.meter)
        self.recalled_links: dict[Group, LinkHistory] = {}  # of restored groups, until made again
        self._channels = {JOB: self.job}
        self._registering = threading.Lock()
        self._closed: ActorcommError | None = None

    @property
    def channels(self) -> list[Channel]:
        return list(self._channels.values())

    @property
    def is_short_handed(self) -> bool:
        """Whether a call is pending in a group that a newcomer could join."""
        standing = self.standing
        present = set(standing.ranks_of(())).difference(standing.lost)
        return any(c.newest() and not present.issuperset(c.group.ranks) for c in self.channels)

    @property
    def _queues(self) -> list[Channel | Post]:
        return [*self._channels.values(), self.post]

    # In the caller's thread.

    def open_group(self, ranks: tuple[int, ...]) -> Channel:
        """It takes the lowest free number, as the same call does on the other members."""
        with self._registering:
            if self._closed is not None:
                raise copy.copy(self._closed)
            taken = {channel.group for channel in self._channels.values() if channel.is_open}
            group = next(g for n in itertools.count() if (g := Group(ranks, n)) not in taken)
            if group not in self._channels:
                if sum(each.number != FREIGHT for each in self._channels) > MAX_GROUPS:
                    raise InvalidArgument(
                        f"a rank can have {MAX_GROUPS} groups; make each once and keep it, "
                        "or close() one before making it again"
                    )
                self._channels[group] = Channel(group, self.standing, self.pool, self.wiring)
            channel = self._channels[group]
            if (history := self.recalled_links.pop(group, None)) is not None:
                channel.recall(history)
            channel.is_open = True
            return channel

    def close_group(self, channel: Channel) -> None:
        channel.release_after_queue()
        channel.is_open = False

    def newest(self) -> Operation[Any] | None:
        """One of the operations that leaving has to wait for, if there is any."""
        return next(filter(None, (queue.newest() for queue in self._queues)), None)

    def forsake(self, error: ActorcommError) -> None:
        self._registering, self._closed = threading.Lock(), error
        for queue in self._queues:
            queue.forsake(error)

    # On the rank's loop.

    def halt(self) -> None:
        self.standing.halted = True
        self.wiring.fabrics.current.halt()
        for channel in self.channels:
            channel.halt()
        self._downtime.begin([at for c in self.channels if (at := c.busy_since) is not None])

    def withdraw(self) -> None:
        """Halt for good. Pending operations keep their buffers until `close`."""
        self.standing.withdrawn = True
        self.halt()

    def observe_waits(self) -> list[Wait]:
        return [*filter(None, (queue.observe_wait() for queue in self._queues))]

    def _freight(self, sender: int, receiver: int) -> Channel:
        with self._registering:
            if (group := Group((sender, receiver), FREIGHT)) not in self._channels:
                self._channels[group] = Channel(group, self.standing, self.pool, self.wiring)
            return self._channels[group]

    # On the communicator's worker.

    def report(self) -> tuple[Progress, ...]:
        reports = tuple(each for each in map(Channel.report, self.channels) if each.held)
        if any(report.committed for report in reports):
            self.standing.note_use()
        return reports

    def report_when_clear(self, view: int) -> tuple[Progress, ...]:
        """The next view must not begin while a library still works on this one."""
        reports, own = self.report(), self.standing.view
        self.wiring.fabrics.await_aborts()
        # A rank that is leaving installs no more views, so its progress may be of an earlier one.
        return reports if own is not None and own.number == view else ()

    def install(self, install: Install) -> None:
        standing, settled = self.standing, dict(install.settled)
        if standing.withdrawn or (standing.view and standing.view.number >= install.view.number):
            return
        if standing.view and not set(install.view.members) <= set(standing.view.members):
            with self._registering:  # A newcomer has none of these figures.
                self.recalled_links = {}
        for channel in self.channels:
            channel.settle(settled.get(channel.group, 0), install.view)
        with self._registering:
            for channel in self.channels:
                if not channel.is_open and channel.newest() is None:
                    del self._channels[channel.group]
        self.wiring.fabrics.renew(install.view.number)
        self._downtime.install(install, self.job.is_in_sync)
        standing.install(install)

    def acknowledge(self, view: View) -> None:
        """The end of a sync."""
        has_changed = view.number != self.standing.synced_view
        self.standing.acknowledge(view)
        if has_changed:
            with self._registering:
                for channel in self.channels:
                    channel.refresh()
            self.wiring.wake_communicator(self.post)
            self._downtime.end_sync(view)

    def drain(self) -> None:
        """The end of a sync at which this rank leaves. Its groups and sends may still finish."""
        self.standing.has_drained = True
        self.job.refresh()
        self.wiring.leave(None)

    def close(self, error: ActorcommError) -> None:
        with self._registering:
            self._closed = error
        for channel in self.channels:
            channel.close(error)
        self.wiring.fabrics.close()
        self.pool.release_idle(older_than_s=0)
