"""The founders find the newest checkpoint that is whole on any of their disks, and all take it.

Those who see that disk read it, and hand the others the state and their residuals.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from actorcomm import storage
from actorcomm.comm import offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Raised, Steps
from actorcomm.compression.keys import Residual
from actorcomm.errors import CheckpointError
from actorcomm.rank.restoring import try_reading, warn_of_damage
from actorcomm.rank.saving import MAX_NAMED_PROBLEMS, attempt, list_problems
from actorcomm.training.checkpoints import contents, layout
from actorcomm.training.checkpoints.clerk import survey
from actorcomm.training.checkpoints.contents import Contents, Saved
from actorcomm.training.checkpoints.ledger import Desk, Ledger
from actorcomm.training.checkpoints.meetings import hand_over, outlasting

SIGNATURE = "a trainer's look into checkpoint_dir"


class Resumed(NamedTuple):
    saved: Saved | None
    ledger: Ledger
    desk: Desk


def resuming(engine: Engine, folder: Path) -> Operation[Resumed]:
    return engine.job.submit(outlasting(SIGNATURE, partial(_resume, engine, folder)))


def _resume(engine: Engine, folder: Path, party: Party) -> Steps:
    token = (yield from offers.tell(SIGNATURE, storage.new_token(), party))[0]
    names, unlisted = yield from attempt(engine, partial(_list, folder))
    desk, unusable = yield from attempt(
        engine, None if unlisted else partial(survey, folder, token)
    )
    desk = desk or Desk(problem=unusable)
    news = yield from offers.tell(SIGNATURE, (names, unlisted, desk), party)
    desks = [Desk(*each) for _, _, each in news]
    # A folder that cannot be listed may hold the newest checkpoint.
    if any(problems := [problem for _, problem, _ in news]):
        return _refusal(folder, list_problems(party.ranks, problems))
    if all(problems := [each.problem for each in desks]):
        where = list_problems(party.ranks, problems)
        return _refusal(folder, f"since nothing can be written there {where}")
    ledger = Ledger(max(each.highest_number for each in desks), is_surveyed=True)
    skipped: list[tuple[str, str]] = []
    for name, readers in _copies(party.ranks, [names for names, _, _ in news], desks):
        reader_of = layout.share_out(party.ranks, readers)
        found, verdicts = yield from _read(engine, folder / name, party, reader_of)
        damages, problems, steps, are_sharded = map(list, zip(*verdicts, strict=True))
        if any(problems):
            return _refusal(folder, list_problems(party.ranks, problems))
        if any(damages):
            skipped.append((name, list_problems(party.ranks, damages)))
            continue
        saved = yield from _spread(party, reader_of, found)
        if isinstance(saved, Raised):
            return saved
        readers_here = (found and found.readers) or ()
        saved = saved._replace(
            is_sharded=any(are_sharded), readers=readers_here, openers=party.view.members
        )
        is_second = any(name == each for each, _ in skipped)
        warn_of_damage(party, skipped, f"another copy of {name}" if is_second else name)
        step, damaged = max(steps), tuple(name for name, _ in skipped)
        return Resumed(saved, ledger._replace(step=step, safe_step=step, damaged=damaged), desk)
    if skipped:
        listed = "; ".join(where for _, where in skipped[:MAX_NAMED_PROBLEMS])
        remedy = "To start afresh, move them away."
        return _refusal(folder, f"since every checkpoint there is damaged: {listed}. {remedy}")
    return Resumed(None, ledger, desk)


def _list(folder: Path) -> list[str]:
    if (names := storage.find(folder)) == ["."]:
        raise CheckpointError(
            f"{folder} is one checkpoint, and checkpoint_dir must be the folder that holds them. "
            "To go on from this one, copy it into an empty folder"
        )
    return names


def _copies(
    ranks: Sequence[int], listings: Sequence[Sequence[str]], desks: Sequence[Desk]
) -> Iterator[tuple[str, list[int]]]:
    """Each copy of each checkpoint, newest first, with the ranks that see it."""
    seen: dict[str, dict[object, list[int]]] = {}
    for rank, names, desk in zip(ranks, listings, desks, strict=True):
        for name in names:
            seen.setdefault(name, {}).setdefault(desk.disk or rank, []).append(rank)
    for name in sorted(seen, key=storage.age_of):
        yield from ((name, readers) for readers in seen[name].values())


def _read(engine: Engine, path: Path, party: Party, reader_of: dict[int, int]) -> Steps:
    """Returns what this member has read, and each one's damage, other problem, step and kind."""
    me = party.ranks[party.place]
    heirs = [heir for heir, reader in reader_of.items() if reader == me]
    read = partial(try_reading, path, partial(contents.read, members=party.ranks, heirs=heirs))
    result, _ = yield from attempt(engine, read if heirs else None)
    found, (damage, problem, _) = result or (None, ("", "", ""))
    verdict = damage, problem, found.step if found else 0, bool(found and found.readers is not None)
    return found, (yield from offers.tell(SIGNATURE, verdict, party))


def _spread(party: Party, reader_of: dict[int, int], found: Contents | None) -> Steps:
    me = party.ranks[party.place]
    state, residuals = (found.state, found.residuals) if found else (None, {})
    if far := [rank for rank, reader in reader_of.items() if reader != rank]:
        giver_of = dict.fromkeys(far, reader_of[far[0]])
        taken = yield from hand_over(SIGNATURE, party, giver_of, lambda: state)
        if isinstance(taken, Raised):
            return taken
        state = taken[0] if taken else state
    own: list[Any] = residuals.get(me, [])
    for heir_of in layout.in_rounds([reader_of]):
        giver_of = {heir: reader for reader, heir in heir_of.items()}
        give = partial(residuals.pop, heir_of.get(me, me), [])
        if isinstance(taken := (yield from hand_over(SIGNATURE, party, giver_of, give)), Raised):
            return taken
        own = taken[0] if taken else own
    return Saved(state, [Residual(*each) for each in own])


def _refusal(folder: Path, why: str) -> Raised:
    return Raised(CheckpointError(f"opening the checkpoint_dir {folder} failed {why}"))
