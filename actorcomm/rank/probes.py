"""Answers what an operator asks about this rank's tree, through the node."""

import asyncio

from actorcomm.actors import Supervisor, inspection
from actorcomm.cluster.uplink import Uplink
from actorcomm.errors import ActorcommError
from actorcomm.protocol.messages import Finding, Probe

MAX_ACTORS = 100


class Probes:
    def __init__(self, top: Supervisor, uplink: Uplink) -> None:
        self._top, self._uplink = top, uplink
        self._tasks: set[asyncio.Task[None]] = set()

    def take(self, probe: Probe) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(probe)))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, probe: Probe) -> None:
        try:
            finding = Finding(probe.call, await self._look(probe))
        except ActorcommError as error:
            finding = Finding(probe.call, refusal=inspection.clip(str(error)))
        self._uplink.send(finding)

    async def _look(self, probe: Probe) -> object:
        slot = inspection.find(self._top, probe.path, f"{probe.title}/") if probe.path else None
        match probe.verb:
            case "status":
                return inspection.describe_tree(self._top, MAX_ACTORS)
            case "stacks":
                return inspection.describe_stacks(self._top, slot)
            case "restart":
                await inspection.renew(self._top, probe.path)
                return None
