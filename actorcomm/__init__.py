"""Collective communication and distributed training that keep going when a rank dies."""

from typing import TYPE_CHECKING

from actorcomm import _lazy, errors

if TYPE_CHECKING:
    from actorcomm import compression, optim
    from actorcomm import ray as ray
    from actorcomm import testing as testing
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
    from actorcomm.cluster.attachment import attach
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
        JobFailed,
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
    from actorcomm.optim.scaling import LossScale
    from actorcomm.rank.communicator import Communicator
    from actorcomm.rank.connect import connect
    from actorcomm.spawning.local import spawn
    from actorcomm.storage import has_checkpoint
    from actorcomm.telemetry.diagnosis import Diagnosis
    from actorcomm.telemetry.stats import Stats
    from actorcomm.training.sites.arrays import FederatedAveraging, LocalSGD, Round
    from actorcomm.training.tensorboard import TensorBoard
    from actorcomm.training.trainer import ArrayTrainer, Step
    from actorcomm.training.tuning import Tuning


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
    "Diagnosis",
    "Disconnected",
    "Down",
    "Drained",
    "Evicted",
    "Exit",
    "FederatedAveraging",
    "Ignore",
    "InvalidArgument",
    "JobFailed",
    "LocalSGD",
    "LossScale",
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
    "Round",
    "StartFailed",
    "StateLost",
    "Stats",
    "Status",
    "Step",
    "Supervisor",
    "SupervisorGaveUp",
    "TensorBoard",
    "Timer",
    "Tuning",
    "Unavailable",
    "attach",
    "compression",
    "connect",
    "has_checkpoint",
    "message",
    "optim",
    "run",
    "spawn",
]

if not TYPE_CHECKING:
    # A node needs no arrays, and every job waits for its node to start.
    _HOMES = {
        **{name: "errors" if hasattr(errors, name) else "actors" for name in __all__},
        **{package: package for package in ("compression", "optim", "ray", "testing")},
        "ArrayTrainer": "training.trainer",
        "Call": "comm.plan",
        "Communicator": "rank.communicator",
        "Diagnosis": "telemetry.diagnosis",
        "FederatedAveraging": "training.sites.arrays",
        "LocalSGD": "training.sites.arrays",
        "LossScale": "optim.scaling",
        "Operation": "comm.operation",
        "Plan": "comm.plan",
        "Round": "training.sites.arrays",
        "Stats": "telemetry.stats",
        "Step": "training.trainer",
        "TensorBoard": "training.tensorboard",
        "Tuning": "training.tuning",
        "attach": "cluster.attachment",
        "connect": "rank.connect",
        "has_checkpoint": "storage",
        "message": "cluster.registry",
        "spawn": "spawning.local",
    }
    __getattr__, __dir__ = _lazy.offer(__name__, _HOMES)
