"""How a trainer's collectives go on after a loss."""

from actorcomm.rank.communicator import Communicator
from actorcomm.training.script import Waits, outcome


def recover(comm: Communicator) -> Waits[None]:
    """Acknowledge the losses. Without state, a sync admits nobody, and nobody drains at it."""
    yield from outcome(
        comm._custody.sync("a trainer's recovery", None, None, None, ends_step=False)
    )
