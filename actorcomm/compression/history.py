"""Gives a newcomer the count of calls and the warm starts that the other members have."""

from collections.abc import Sequence

from actorcomm.comm import offers
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.procedure import Party, Steps
from actorcomm.compression.keys import Memory


def agree_on_history(memories: Sequence[Memory], signature: str, party: Party) -> Steps:
    """Returns them with the history of the member that has seen most. It asks once in a view."""
    view = party.view.number
    if all(memory.view == view for memory in memories):
        return memories
    signature = fit_text(f"{signature} for the first time with these members")
    seen = yield from offers.tell(signature, sum(memory.calls for memory in memories), party)
    histories = [(memory.calls, memory.start) for memory in memories]
    if min(seen) < max(seen):
        donor = seen.index(max(seen))
        own = histories if party.place == donor else None
        histories = (yield from offers.tell(signature, own, party))[donor]
    pairs = zip(memories, histories, strict=True)
    return [Memory(memory.residual, calls, start, view) for memory, (calls, start) in pairs]
