"""`checkpoint()`: all members write their parts, and the first publishes them.

The save commits when all have told each other that their parts are on the disk. Before that, a
loss discards the draft. After it, each member knows the manifest, so the survivors finish the work.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from actorcomm import storage
from actorcomm.comm import offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Interruption, Party, Pending, Raised, Steps
from actorcomm.compression.keys import Residual
from actorcomm.errors import (
    ActorcommError,
    CheckpointError,
    InvalidArgument,
    MembershipChanged,
    describe_reason,
    name_ranks,
    require_count,
)
from actorcomm.protocol.messages import JOB, Group
from actorcomm.rank.counters import read_counters
from actorcomm.rank.holdings import Holdings, adopt, fetch
from actorcomm.storage import Draft, Manifest, Seal

MAX_NAMED_PROBLEMS = 3
IO_ERRORS = (CheckpointError, MemoryError, OSError)


def saving(
    engine: Engine, holdings: Holdings, path: Any, state: object, step: int | None, keep: object
) -> Pending:
    """Without a `step`, it is the one that the last sync began."""
    return _Save(engine, holdings, path, state, step, keep).pending


class _Save:
    def __init__(
        self,
        engine: Engine,
        holdings: Holdings,
        path: Any,
        state: object,
        step: int | None,
        keep: object,
    ) -> None:
        self._step = engine.standing.step if step is None else step
        self._engine, self._holdings = engine, holdings
        self._folder = storage.as_folder("path", path)
        if (
            holdings.trainers_folders
            and os.path.realpath(self._folder) in holdings.trainers_folders
        ):
            raise InvalidArgument(
                f"{self._folder} is a trainer's checkpoint_dir; give checkpoint() another folder"
            )
        self._keep = None if keep is None else require_count("keep", keep, 1)
        self._state = None if state is None else storage.flatten(state, "state", adopt)
        # Groups have orders of their own, so only the call itself is a moment that all share.
        self._groups = _open_groups(holdings)
        given, with_state = str(Path(os.fsdecode(path))), "" if state is None else ", state"
        self._signature = fit_text(f"checkpoint({given!r}{with_state}, keep={self._keep})")
        self._draft: Draft | None = None
        self._manifest: Manifest | None = None  # once the save has committed
        self._damaged: set[str] = set()
        self.pending = Pending(Operation(self._signature), self._run)
        self.pending.operation._on_done(self._end)

    def _run(self, party: Party) -> Steps:
        if self._manifest is None:
            self._drop_draft()  # of an earlier view
            if failure := (yield from self._write(party)):
                return (yield from self._fail(party, failure))
        # Past this, all know of the commit. So a rank on its way out can publish nothing else.
        yield from self._tell(None, party)
        _, problem = yield from self._attempt(self._publish if party.place == 0 else None)
        if failure := self._failure(party, (yield from self._tell(problem, party))):
            return (yield from self._fail(party, failure))
        assert self._draft is not None
        assert self._manifest is not None
        self._engine.wiring.meter.note_checkpoint(self._manifest.step)
        return self._draft.published

    def _write(self, party: Party) -> Steps:
        """Returns what went wrong on any member."""
        # First, so that calls which differ touch no file.
        news = yield from self._tell(self._news(party), party)
        self._damaged = {name for each in news for name in each["damaged"]}
        step, leads = news[0]["step"], party.place == 0
        begin = partial(self._begin, party.view.number, step)
        name, problem = (
            yield from self._tell((yield from self._attempt(begin if leads else None)), party)
        )[0]
        if problem:
            return self._failure(party, [problem])
        write = partial(self._write_parts, party, name, news)
        results = yield from self._tell((yield from self._attempt(write)), party)
        if failure := self._failure(party, [problem for _, problem in results]):
            return failure
        seals = {part: Seal(*seal) for written, _ in results for part, seal in written.items()}
        self._manifest = Manifest(party.view.number, step, seals)
        self.pending.outlasts_losses = True
        return None

    def _news(self, party: Party) -> dict[str, Any]:
        """A group's first member speaks for it, since all must get back the same link costs."""
        me, present, restored = party.ranks[party.place], set(party.ranks), self._holdings.restored
        groups = [
            {**channel.group._asdict(), "links": channel.link_samples()}
            for channel in self._engine.channels
            if channel.group == JOB or channel.group in self._groups
            if next(filter(present.__contains__, channel.group.ranks or party.ranks)) == me
        ]
        damaged = [path.name for path in restored.skipped] if restored else []
        step, seat = self._step, self._holdings.seat()
        return {"step": step, "seat": seat, "groups": groups, "damaged": damaged}

    def _begin(self, view: int, step: int) -> str:
        self._draft = Draft.begin(self._folder, view, step)
        return self._draft.name

    def _write_parts(self, party: Party, name: str, news: Sequence[Any]) -> dict[str, object]:
        self._draft = draft = self._draft or Draft.join(self._folder, name)
        residuals = {JOB: self._holdings.keys_of(JOB).export()} | self._groups
        own = {
            "stats": self._read_counters(),
            "groups": [
                {**group._asdict(), "residuals": [each._asdict() for each in kept]}
                for group, kept in residuals.items()
            ],
        }
        parts = {f"rank-{party.ranks[party.place]}": storage.flatten(own, "a residual", adopt)}
        if party.place == 0:
            seats = zip(party.ranks, party.planner.network.nodes, news, strict=True)
            job = {
                "members": [{"rank": r, "node": n, "seat": each["seat"]} for r, n, each in seats],
                "groups": [group for each in news for group in each["groups"]],
            }
            parts["job"] = storage.flatten(job, "the job")
            if self._state is not None:
                parts["state"] = self._state
        seals = {part: draft.write(part, value, fetch) for part, value in parts.items()}
        return {part: (seal.bytes, seal.sha256) for part, seal in seals.items()}

    def _read_counters(self) -> object:
        holdings, meter = self._holdings, self._engine.wiring.meter
        return msgspec.to_builtins(read_counters(holdings.earlier, holdings.ledger, meter))

    def _publish(self) -> None:
        assert self._draft is not None
        assert self._manifest is not None
        self._draft.publish(self._manifest)
        if self._keep is not None:
            storage.prune(self._folder, self._keep, self._damaged)

    def _attempt(self, work: Callable[[], object] | None) -> Steps:
        return attempt(self._engine, work)

    def _tell(self, value: object, party: Party) -> Steps:
        return offers.tell(self._signature, value, party)

    def _failure(self, party: Party, problems: Sequence[str]) -> CheckpointError | None:
        if not any(problems):
            return None
        return CheckpointError(
            f"{self._signature} failed {list_problems(party.ranks, problems)}. "
            "Earlier checkpoints are unharmed, and the job can go on."
        )

    def _fail(self, party: Party, failure: CheckpointError) -> Steps:
        """The disk has its room back by the time that any member raises."""
        self._drop_draft()
        yield from self._tell("discarded", party)
        return Raised(failure)

    def _drop_draft(self) -> None:
        if self._draft is not None:
            self._draft.discard()
            if self._manifest is None:
                self._draft.close()
                self._draft = None

    def _end(self) -> None:
        # After any other error this rank is out of the job, which may yet publish the draft.
        if isinstance(self.pending.operation._error, MembershipChanged):
            self._drop_draft()
        if self._draft is not None:
            self._draft.close()
        del self.pending  # It refers back to this, which refers to the user's arrays.


def _open_groups(holdings: Holdings) -> dict[Group, list[Residual]]:
    groups: dict[Group, list[Residual]] = {}
    for group, keys in list(holdings.keys.items()):
        if group != JOB and keys.is_in_use:
            raise InvalidArgument(
                f"an all_reduce with a key is pending in the group {group.ranks}, so its "
                "residuals are not settled; wait for it before checkpoint()"
            )
        if group != JOB:
            groups[group] = keys.export()
    return groups


def attempt(engine: Engine, work: Callable[[], object] | None) -> Steps:
    """Work on the disk between two exchanges. Returns its result and its problem."""
    if not engine.standing.is_running:  # The view change should not wait for the disk.
        yield Interruption()
    try:
        return (work() if work else None), ""
    except IO_ERRORS as error:
        return None, explain(error)


def speaks_for_node(party: Party) -> bool:
    """For a warning that all have, of which one in each node's output is enough."""
    nodes = party.planner.network.nodes
    return nodes.index(nodes[party.place]) == party.place


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) if isinstance(error, ActorcommError) else describe_reason(error)


def list_problems(ranks: Sequence[int], problems: Sequence[str]) -> str:
    """Write "on ranks 1, 2 (No space left on device)"."""
    having: dict[str, list[int]] = {}
    for rank, problem in zip(ranks, problems, strict=False):
        if problem:
            having.setdefault(problem, []).append(rank)
    texts = [f"on {name_ranks(who)} ({problem})" for problem, who in having.items()]
    more = len(texts) > MAX_NAMED_PROBLEMS
    return ", ".join(texts[:MAX_NAMED_PROBLEMS]) + ", and on others" * more
