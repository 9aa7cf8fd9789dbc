"""`connect(restore=...)`: the founders agree on the newest checkpoint that is whole for all.

Each reads only its own share of the parts, and nothing is taken over until all have found theirs
whole. A rank that joins late takes no part: the job has moved on, and `sync` brings it up to date.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from actorcomm import storage
from actorcomm.comm import offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Interruption, Party, Pending, Raised, Steps
from actorcomm.compression.keys import Residual, merge
from actorcomm.errors import CheckpointError
from actorcomm.protocol.messages import JOB, Group
from actorcomm.rank.counters import Counters
from actorcomm.rank.holdings import Holdings, Restored, revive
from actorcomm.rank.saving import (
    IO_ERRORS,
    MAX_NAMED_PROBLEMS,
    explain,
    list_problems,
    speaks_for_node,
)
from actorcomm.schedules.network import LinkHistory
from actorcomm.storage import Checkpoint, Damaged

log = logging.getLogger("actorcomm")

SIGNATURE = "connect(restore=...)"
TRAINERS_PART = "trainer"  # Only a trainer's checkpoints have it.

T = TypeVar("T")
Seats = list[tuple[int, int, str]]  # each member's rank, its node, and `Holdings.seat`


class _Share(msgspec.Struct):
    """What one member takes from a checkpoint."""

    step: int
    state: Any
    seats: Seats
    links: dict[Group, LinkHistory]
    residuals: dict[Group, list[Residual]] = msgspec.field(default_factory=dict)
    dropped: list[str] = msgspec.field(default_factory=list)
    counters: Counters = msgspec.field(default_factory=Counters)


def restoring(engine: Engine, holdings: Holdings, folder: Path) -> Pending:
    def procedure(party: Party) -> Steps:
        try:
            names, problem = storage.find(folder), ""
        except OSError as error:
            names, problem = [], explain(error)
        news = yield from offers.tell(SIGNATURE, (names, problem, holdings.seat()), party)
        listings, problems, seats = zip(*news, strict=True)
        if any(problems):
            return _refusal(folder, list_problems(party.ranks, problems))
        skipped: dict[Path, str] = {}
        for name in sorted(set().union(*listings), key=storage.age_of):
            if not engine.standing.is_running:  # The view change should not wait for the disk.
                yield Interruption()
            read = partial(_read, party=party, job=engine.standing.ranks_of(()))
            share, verdict = try_reading(folder / name, read)
            verdicts = yield from offers.tell(SIGNATURE, verdict, party)
            damages, problems, manifests = zip(*verdicts, strict=True)
            if any(problems):
                return _refusal(folder, list_problems(party.ranks, problems))
            if any(damages):
                skipped[folder / name] = list_problems(party.ranks, damages)
            elif len(set(manifests)) > 1:
                return _refusal(folder, "since the ranks see different checkpoints there")
            else:
                assert share is not None
                _warn(party, folder / name, share, skipped)
                _take_over(engine, holdings, party, share, seats)
                groups = tuple(group.ranks for group in share.residuals if group != JOB)
                found = tuple(rank for rank, _, _ in share.seats), groups, tuple(skipped)
                holdings.restored = Restored(folder / name, share.step, share.state, *found)
                return None
        return _none_is_whole(folder, list(skipped.values()), all(listings))

    return Pending(Operation(SIGNATURE), procedure, outlasts_losses=True)


def try_reading(path: Path, read: Callable[[Checkpoint], T]) -> tuple[T | None, tuple[str, ...]]:
    """The verdict holds the damage, any other problem, and what tells this checkpoint apart."""
    try:
        checkpoint = Checkpoint(path)
        return read(checkpoint), ("", "", checkpoint.checksum)
    except Damaged as error:
        return None, (str(error), "", "")
    except IO_ERRORS as error:
        return None, ("", explain(error), "")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return None, (f"{path} was not written by actorcomm: {error!r}", "", "")


def _read(checkpoint: Checkpoint, party: Party, job: Sequence[int]) -> _Share:
    if TRAINERS_PART in checkpoint.manifest.parts:
        raise CheckpointError(
            f"{checkpoint.path} is a trainer's. Pass its folder to the trainer as checkpoint_dir, "
            "and not to connect()"
        )
    saved, me = checkpoint.read("job"), party.ranks[party.place]
    seats = [(each["rank"], each["node"], each["seat"]) for each in saved["members"]]
    links = {_group(each): LinkHistory(each["links"]) for each in saved["groups"]}
    state = checkpoint.read("state", revive) if "state" in checkpoint.manifest.parts else None
    share = _Share(checkpoint.manifest.step, state, seats, links)
    before, inherited = [rank for rank, _, _ in seats], []
    for rank in bequeathers(before, party.ranks, me):
        part = checkpoint.read(f"rank-{rank}")
        if rank == me:
            share.counters = msgspec.convert(part["stats"], Counters)
        for each in part["groups"]:
            group, kept = _group(each), [*map(as_residual, each["residuals"])]
            if group == JOB:
                inherited += kept
            elif rank == me and set(group.ranks) <= set(job):
                share.residuals[group] = kept
            elif kept:
                share.dropped.append(f"rank {rank} in the group {group.ranks}")
    share.residuals[JOB] = merge(inherited, len(party.ranks) / len(before))
    return share


def bequeathers(before: Sequence[int], now: Sequence[int], me: int) -> list[int]:
    """Whose parts this member reads. Each has one heir: its own rank, or else the least laden."""
    old, new = set(before), set(now)
    heirs = sorted(now, key=old.__contains__)
    orphans = [rank for rank in before if rank not in new]
    return [me] * (me in old) + orphans[heirs.index(me) :: len(heirs)]


def as_residual(saved: dict[str, Any]) -> Residual:
    """Without what a later release may have added."""
    return Residual(**{name: saved[name] for name in Residual._fields if name in saved})


def _group(saved: dict[str, Any]) -> Group:
    return Group(tuple(saved["ranks"]), saved["number"])


def _take_over(
    engine: Engine, holdings: Holdings, party: Party, share: _Share, seats: Sequence[str]
) -> None:
    engine.standing.step, holdings.earlier = share.step, share.counters
    for codec, stats in share.counters.codecs.items():
        holdings.ledger.add(codec, stats)
    for group, residuals in share.residuals.items():
        holdings.keys_of(group).restore(residuals)
    if share.seats == list(zip(party.ranks, party.planner.network.nodes, seats, strict=True)):
        party.planner.recall(share.links.pop(JOB, LinkHistory()))
        engine.recalled_links = share.links


def _warn(party: Party, path: Path, share: _Share, skipped: dict[Path, str]) -> None:
    warn_of_damage(party, skipped.items(), path)
    for whose in share.dropped:
        log.warning("the residuals of %s are dropped, since this job lacks one of those", whose)


def warn_of_damage(party: Party, skipped: Iterable[tuple[object, str]], instead: object) -> None:
    for damaged, where in skipped if speaks_for_node(party) else ():
        log.warning("checkpoint %s is damaged %s; falling back to %s", damaged, where, instead)


def _refusal(folder: Path, why: str) -> Raised:
    return Raised(CheckpointError(f"restoring from {folder} failed {why}"))


def _none_is_whole(folder: Path, damages: Sequence[str], all_see_some: bool) -> Raised:
    if not damages:
        return _refusal(
            folder,
            "since there is no checkpoint. To start afresh in that case, pass "
            "restore=path if actorcomm.has_checkpoint(path) else None.",
        )
    why = (
        "since every checkpoint there is damaged" if all_see_some else "since not all ranks see it"
    )
    return _refusal(folder, f"{why}: {'; '.join(damages[:MAX_NAMED_PROBLEMS])}")
