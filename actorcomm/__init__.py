"""Collective communication and distributed training that keep going when a rank dies."""

import importlib
from typing import TYPE_CHECKING

from actorcomm import compression, optim
from actorcomm.actors import (
    Actor,
    Child,
    DeadLetter,
    Down,
    Exit,
    Monitor,
    NodeDown,
    NodeUp,
    Pool,
    Reason,
    Ref,
    Reply,
    Status,
    Supervisor,
    Timer,
    run,
)
from actorcomm.cluster.registry import message
from actorcomm.comm.operation import Operation
from actorcomm.comm.plan import Call, Plan
from actorcomm.errors import (
    ActorcommError,
    ActorDied,
    CallCycle,
    CallTimeout,
    CheckpointError,
    Disconnected,
    Drained,
    Evicted,
    Ignore,
    InvalidArgument,
    MailboxFull,
    MembershipChanged,
    Mismatch,
    NoQuorum,
    Refuse,
    RemoteError,
    StartFailed,
    StateLost,
    SupervisorGaveUp,
    Unavailable,
)
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.connect import connect
from actorcomm.storage import has_checkpoint
from actorcomm.training.step import Step
from actorcomm.training.trainer import ArrayTrainer

if TYPE_CHECKING:
    from actorcomm import testing as testing
    from actorcomm.cluster.attachment import attach
else:

    def __getattr__(name: str) -> object:
        if name == "testing":  # Only tests should pay for loading it.
            return importlib.import_module("actorcomm.testing")
        if name == "attach":
            return importlib.import_module("actorcomm.cluster.attachment").attach
        raise AttributeError(f"module 'actorcomm' has no attribute {name!r}")


__all__ = [
    "Actor",
    "ActorDied",
    "ActorcommError",
    "ArrayTrainer",
    "Call",
    "CallCycle",
    "CallTimeout",
    "CheckpointError",
    "Child",
    "Communicator",
    "DeadLetter",
    "Disconnected",
    "Down",
    "Drained",
    "Evicted",
    "Exit",
    "Ignore",
    "InvalidArgument",
    "MailboxFull",
    "MembershipChanged",
    "Mismatch",
    "Monitor",
    "NoQuorum",
    "NodeDown",
    "NodeUp",
    "Operation",
    "Plan",
    "Pool",
    "Reason",
    "Ref",
    "Refuse",
    "RemoteError",
    "Reply",
    "StartFailed",
    "StateLost",
    "Status",
    "Step",
    "Supervisor",
    "SupervisorGaveUp",
    "Timer",
    "Unavailable",
    "attach",
    "compression",
    "connect",
    "has_checkpoint",
    "message",
    "optim",
    "run",
]
