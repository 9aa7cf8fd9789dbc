"""The actor behind `actorcomm status`, `restart`, `drain` and `stacks`."""

import asyncio
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec

from actorcomm.actors import Actor, Reply, inspection
from actorcomm.errors import ActorcommError, InvalidArgument, Refuse
from actorcomm.node.job import JobRunner
from actorcomm.node.roster import Entry, Roster
from actorcomm.node.tree_thread import TreeThread

PROBE_S = 0.5  # A rank or a loop that takes longer to answer is busy.
DEFAULT_WAIT_S = 60.0
MAX_RANK_TREES = 64
MAX_RANK_STACKS = 16
MAX_REQUESTS = 64  # at once


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """It travels as a dict."""

    verb: Literal["status", "stacks", "restart", "drain", "job", "trace"]
    path: str = ""
    timeout: float = DEFAULT_WAIT_S
    reader: tuple[str, bool, bool] = ("", False, False)  # the arguments of `Tracer.serve`


class Admin(Actor[object]):
    """It runs on the node's own loop, and works on requests side by side."""

    def __init__(
        self,
        name: str,
        address: str,
        tree: TreeThread,
        job: JobRunner | None,
        nodes: Callable[[], Iterable[str]],
        say: Callable[[str], None],
    ) -> None:
        self._name, self._address, self._tree = name, address, tree
        self._job, self._job_path, self._nodes, self._say = job, job.path if job else "", nodes, say
        self._requests: set[asyncio.Task[object]] = set()

    async def handle(self, message: object) -> None:
        try:
            request = msgspec.convert(message, Request)
        except msgspec.ValidationError as error:
            raise Refuse(f"this is no request that the node knows: {error}") from None
        if len(self._requests) >= MAX_REQUESTS:
            raise Refuse(f"the node is working on {MAX_REQUESTS} requests; try again")
        self._requests.add(task := self.spawn(self._answer(request, self.defer())))
        task.add_done_callback(self._requests.discard)

    async def _answer(self, request: Request, reply: Reply) -> None:
        path, timeout = request.path.strip("/"), request.timeout
        try:
            match request.verb:
                case "status":
                    reply.send(await self._status())
                case "stacks":
                    reply.send(await self._stacks(path))
                case "restart":
                    reply.send(await self._restart(path, timeout))
                case "drain":
                    reply.send(await self._drain(path, timeout))
                case "job":
                    reply.send(self._part_in_job())
                case "trace":
                    reply.send(self._trace(*request.reader))
        except ActorcommError as error:
            reply.refuse(str(error))

    @property
    def _entries(self) -> list[Entry]:
        roster = self._job and self._job.roster
        return sorted(roster.entries.values(), key=lambda entry: entry.member) if roster else []

    @property
    def _roster(self) -> Roster:
        if self._job is None or self._job.roster is None or not self._job.is_running:
            raise InvalidArgument(f"node {self._name} runs no job now")
        return self._job.roster

    def _title(self, entry: Entry) -> str:
        return f"{self._job_path}/{entry.member.rank}"

    def _find_rank(self, path: str) -> tuple[Entry, str] | None:
        """The rank that a path leads into, and the rest of the path."""
        for entry in self._entries:
            if f"{path}/".startswith(title := f"{self._title(entry)}/"):
                return entry, path[len(title) :]
        return None

    def _find_child(self, path: str) -> Any:
        return inspection.find(self._tree.top, path, others=map(self._title, self._entries))

    async def _status(self) -> dict[str, Any]:
        entries = self._entries
        is_blocked, *trees = await asyncio.gather(
            self._tree.is_blocked(PROBE_S), *map(self._tree_of, entries[:MAX_RANK_TREES])
        )
        tree = job = inspection.describe_tree(self._tree.top)
        for name in self._job_path.split("/"):
            job = next((each for each in job.get("children", ()) if each["name"] == name), {})
        job["ranks"] = [
            {
                "rank": entry.member.rank,
                "incarnation": entry.member.incarnation,
                "pid": entry.pid,
                "state": entry.state,
                "exit_code": entry.code,
                "tree": trees[place] if place < len(trees) else None,
            }
            for place, entry in enumerate(entries)
        ]
        return {
            "name": self._name,
            "address": self._address,
            "pid": os.getpid(),
            "blocked": self._tree.describe_block() if is_blocked else None,
            "tree": tree,
            "nodes": sorted(self._nodes()),
            "job": self._part_in_job(),
        }

    def _part_in_job(self) -> dict[str, Any] | None:
        """It asks no rank, so it works however busy they are."""
        if (
            self._job is None
            or (delegate := self._job.delegate) is None
            or not self._job.is_running
        ):
            return None
        return {
            "id": delegate.job,
            "node": delegate.node,
            "name": self._name,
            "address": self._address,
            "peers": [(node, str(address)) for node, address in delegate.other_gates().items()],
            "ranks": [*map(_describe_rank, self._entries)],
        }

    def _trace(self, token: str, wants_all: bool, is_last: bool) -> Any:
        if self._job is None:
            raise InvalidArgument(f"node {self._name} has no ranks to trace")
        batch = self._job.traces.tracer.serve(token, wants_all, is_last)
        return msgspec.to_builtins(batch, builtin_types=[bytes])

    async def _tree_of(self, entry: Entry) -> Any:
        try:
            return await self._roster.probe(entry, "status", self._title(entry), "", PROBE_S)
        except (TimeoutError, InvalidArgument):  # Its state says why.
            return None

    async def _stacks(self, path: str) -> list[str]:
        if found := self._find_rank(path):
            return await self._stacks_of(*found)
        slot = self._find_child(path) if path else None
        lines = [f"node {self._name}, pid {os.getpid()}"]
        if await self._tree.is_blocked(PROBE_S):
            lines[0] += f": {self._tree.describe_block()}"
        lines += [f"  {line}" for line in inspection.describe_stacks(self._tree.top, slot)]
        entries = self._entries if not path or f"{self._job_path}/".startswith(f"{path}/") else []
        for part in await asyncio.gather(*map(self._stacks_of, entries[:MAX_RANK_STACKS])):
            lines += part
        if len(entries) > MAX_RANK_STACKS:
            lines.append(f"... cut at {MAX_RANK_STACKS} ranks; name a path for the rest")
        return lines

    async def _stacks_of(self, entry: Entry, path: str = "") -> list[str]:
        title = self._title(entry)
        head = f"rank {title}, pid {entry.pid}"
        if not entry.is_connected:
            return [f"{head}: it {entry.why_unreachable()}"]
        roster = self._roster
        try:
            lines = await roster.probe(entry, "stacks", title, path, PROBE_S)
        except TimeoutError:
            lines = inspection.cut_lines(await roster.dump(entry))
            head += ": busy, so only its threads are known" if lines else ": silent, as if frozen"
        return [head, *(f"  {line}" for line in lines)]

    async def _restart(self, path: str, timeout: float) -> str:
        entry, inside = self._find_rank(path) or (None, "")
        try:
            if entry is None:
                await self._restart_child(path, timeout)
            elif inside:
                await self._restart_in_rank(entry, inside, timeout)
            else:
                new = await self._roster.replace(entry, timeout)
                return f"replaced {path}: pid {new.pid}, incarnation {new.member.incarnation}"
        except TimeoutError:
            raise InvalidArgument(
                f"{path} has not restarted in {timeout:g} s, but still may; see `actorcomm status`"
            ) from None
        self._say(f"restarted {path!r}, as `actorcomm restart` asked")
        return f"restarted {path}"

    async def _restart_child(self, path: str, timeout: float) -> None:
        self._find_child(path)
        if await self._tree.is_blocked(min(timeout, 4 * PROBE_S)):
            raise InvalidArgument(f"{self._tree.describe_block()}; see `actorcomm stacks`")
        await asyncio.wait_for(inspection.renew(self._tree.top, path), timeout)

    async def _restart_in_rank(self, entry: Entry, path: str, timeout: float) -> None:
        if entry.is_connected and entry.is_behind:
            raise InvalidArgument(f"rank {entry.member.rank} is busy; see `actorcomm stacks`")
        await self._roster.probe(entry, "restart", self._title(entry), path, timeout)

    async def _drain(self, path: str, timeout: float) -> str:
        roster = self._roster
        path = f"{self._job_path}/{path}" if path.isdigit() else path
        entry, inside = self._find_rank(path) or (None, "")
        if entry is None or inside:
            titles = [self._title(each) for each in self._entries]
            raise InvalidArgument(inspection.say_nearest(path, titles, "no rank of this node"))
        try:
            await roster.drain(entry, timeout)
        except TimeoutError:
            raise InvalidArgument(
                f"{path} has not left in {timeout:g} s. It still will, at its next sync()."
            ) from None
        return f"{path} has left the job"


def _describe_rank(entry: Entry) -> dict[str, Any]:
    total = entry.readings.total(entry.pid) if entry.is_connected else None
    figures = {"total": total, "recent": total and entry.readings.recent(total)}
    return {
        **entry.member._asdict(),
        "pid": entry.pid,
        "state": entry.state,
        "heartbeat_age_seconds": entry.heard_s,
        **msgspec.to_builtins(figures, str_keys=True),
    }
