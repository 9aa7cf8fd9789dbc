"""Actors and supervisors on asyncio, after Erlang/OTP. No tensors and no sockets."""

from actorcomm.actors.actor import Actor
from actorcomm.actors.belongings import Reply, Timer
from actorcomm.actors.child import Child
from actorcomm.actors.local import call_until_answered
from actorcomm.actors.pool import Pool
from actorcomm.actors.ref import Ref
from actorcomm.actors.signals import DeadLetter, Down, Exit, NodeDown, NodeUp, Reason
from actorcomm.actors.slot import Status
from actorcomm.actors.supervisor import Supervisor
from actorcomm.actors.threads import LoopThread, Worker, run
from actorcomm.actors.ties import Monitor

__all__ = [
    "Actor",
    "Child",
    "DeadLetter",
    "Down",
    "Exit",
    "LoopThread",
    "Monitor",
    "NodeDown",
    "NodeUp",
    "Pool",
    "Reason",
    "Ref",
    "Reply",
    "Status",
    "Supervisor",
    "Timer",
    "Worker",
    "call_until_answered",
    "run",
]
