"""The parts of a trainer's checkpoint: what goes into them, and how they are read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from actorcomm import storage
from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, native
from actorcomm.compression.keys import Residual, merge
from actorcomm.errors import CheckpointError
from actorcomm.rank.holdings import adopt, revive
from actorcomm.rank.restoring import TRAINERS_PART, as_residual, bequeathers
from actorcomm.storage import Checkpoint, Flat

VERSION = 1  # of these parts and of the trainer's state, where the files have one of their own
STATE_PART = "state"


class Incomplete(Exception):
    """The members do not hold a whole state, as they stand. It is raised on all of them."""


class OwnShards(NamedTuple):
    own: Any  # a copy, on the host
    holders: tuple[int, ...]  # whose shards make up the whole


class Saved(NamedTuple):
    """All that a trainer needs to go on."""

    state: Any  # the same on all ranks
    residuals: list[Residual]  # this rank's own, whose arrays never change
    shards: OwnShards | None = None  # to be saved
    is_sharded: bool = False  # if it has been read
    readers: Sequence[Callable[[], Any]] = ()  # of the shards that fall to this rank
    openers: Sequence[object] = ()  # the members among whom those are shared out


def common_parts(saved: Saved, members: Sequence[int], owners: Sequence[int]) -> dict[str, Flat]:
    """With copies of the state's arrays, on the host. The `owners` have parts of their own."""
    outline, live = storage.flatten(saved.state, "the trainer's state", adopt)
    head = {"version": VERSION, "members": list(members), "owners": list(owners)}
    head["is_sharded"] = saved.shards is not None
    return {
        TRAINERS_PART: storage.flatten(head, "the trainer"),
        STATE_PART: Flat(outline, {name: _copy_to_host(array) for name, array in live.items()}),
    }


def own_part(saved: Saved) -> Flat | None:
    """What only this rank has, if anything. Nothing is copied."""
    if saved.shards is not None:
        return storage.flatten({"shards": saved.shards.own}, "a shard", adopt)
    own = {"residuals": [each._asdict() for each in saved.residuals]}
    return storage.flatten(own, "a residual", adopt) if saved.residuals else None


def part_of(rank: int) -> str:
    return f"rank-{rank}"


def all_parts(owners: Sequence[int]) -> list[str]:
    return [TRAINERS_PART, STATE_PART, *map(part_of, owners)]


class Contents(NamedTuple):
    """What one member reads."""

    step: int
    state: Any
    residuals: dict[int, list[Residual]]  # by heir
    readers: Sequence[Callable[[], Any]] | None = None  # of their shards, which are not read yet


def read(checkpoint: Checkpoint, members: Sequence[int], heirs: Sequence[int]) -> Contents:
    """For a job of these `members`, of whom the `heirs` get their residuals from this reader."""
    head = _read_head(checkpoint)
    before, owners = head["members"], set(head["owners"])
    step, state = checkpoint.manifest.step, checkpoint.read(STATE_PART, revive)
    if head.get("is_sharded"):
        parts = [part_of(rank) for heir in heirs for rank in bequeathers(before, members, heir)]
        for part in parts:
            checkpoint.check(part)
        return Contents(
            step, state, {}, [partial(_read_shards, checkpoint, each) for each in parts]
        )

    def inheritance(heir: int) -> list[Residual]:
        ranks = [rank for rank in bequeathers(before, members, heir) if rank in owners]
        saved = (each for rank in ranks for each in checkpoint.read(part_of(rank))["residuals"])
        return merge(map(as_residual, saved), len(members) / len(before))

    residuals = {heir: inheritance(heir) for heir in heirs}
    return Contents(step, state, residuals)


def _read_shards(checkpoint: Checkpoint, part: str) -> Any:
    return checkpoint.read(part, revive)["shards"]


def _read_head(checkpoint: Checkpoint) -> Any:
    if TRAINERS_PART not in checkpoint.manifest.parts:
        raise CheckpointError(
            f"{checkpoint.path} is not a trainer's. Open it with connect(restore=...), and give "
            "the trainer a checkpoint_dir of its own"
        )
    if (version := (head := checkpoint.read(TRAINERS_PART))["version"]) > VERSION:
        raise CheckpointError(
            f"{checkpoint.path} is a trainer's of version {version}, and this release reads up to "
            f"version {VERSION}. Upgrade actorcomm, or move it out of the folder"
        )
    return head


def _copy_to_host(array: Array) -> Array:
    sides.copy(copy := sides.empty(array.shape, native(array.dtype), False), array)
    return copy
