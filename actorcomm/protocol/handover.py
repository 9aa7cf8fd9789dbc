"""Who hands state to whom in a sync, and who leaves. Every member works it out alike."""

from collections.abc import Sequence
from typing import NamedTuple

Shard = int | str | tuple[int | str, ...] | None


class Status(NamedTuple):
    shard: Shard
    passes_state: bool
    holds: bool  # It has been through a handover at this door, so its state is the job's.
    newcomer: bool
    sees_knock: bool
    used_doors: tuple[str, ...]
    drains: bool = False
    holds_all: bool = True  # the state of every door
    step: int = 0
    awaits_newcomer: bool = False  # which may still be starting


def choose_donors(door: str, statuses: Sequence[Status]) -> list[int | None]:
    """For each member, the place of the one whose state it goes on with, or None if it is lost.

    At a door's first sync that is the first member of its shard. Later, only a member that does
    not hold the state yet takes another's.
    """
    is_first = not any(door in status.used_doors for status in statuses)
    donors: dict[Shard, int] = {}
    for place, status in enumerate(statuses):
        if not status.newcomer if is_first else status.holds:
            best = donors.get(status.shard)
            if best is None or (status.passes_state and not statuses[best].passes_state):
                donors[status.shard] = place

    def donor_for(taker: Status) -> int | None:
        donor = donors.get(taker.shard)
        has_nothing = donor is not None and not statuses[donor].passes_state
        # Or the taker's own state from the top of the script would count as the job's.
        return None if has_nothing and taker.passes_state and not is_first else donor

    return [place if status.holds else donor_for(status) for place, status in enumerate(statuses)]


def choose_leavers(door: str, statuses: Sequence[Status]) -> list[int]:
    """The places of those that drain now. They stay for as long as others need their state."""
    has_state = any(status.passes_state or door in status.used_doors for status in statuses)
    stayers = [status for status in statuses if not status.drains]
    is_needed = any(status.newcomer or (has_state and not status.holds) for status in statuses)
    is_needed |= has_state and not stayers and any(status.awaits_newcomer for status in statuses)
    if is_needed or (stayers and not any(status.holds_all for status in stayers)):
        return []
    return [place for place, status in enumerate(statuses) if status.drains]
