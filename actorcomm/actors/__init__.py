"""Actors and supervisors on asyncio, after Erlang/OTP. No tensors and no sockets."""

from actorcomm.actors.actor import Actor
from actorcomm.actors.cell import Reason
from actorcomm.actors.child import Child
from actorcomm.actors.ref import Ref, call_until_answered
from actorcomm.actors.supervisor import Supervisor
from actorcomm.actors.threads import LoopThread, Worker, run

__all__ = [
    "Actor",
    "Child",
    "LoopThread",
    "Reason",
    "Ref",
    "Supervisor",
    "Worker",
    "call_until_answered",
    "run",
]
