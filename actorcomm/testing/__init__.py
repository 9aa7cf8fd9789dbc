"""Runs a whole job in one process, on a virtual clock and a simulated network, with faults."""

from actorcomm.schedules.network import Link
from actorcomm.testing.faults import Freeze, Kill, SetLink
from actorcomm.testing.network import Network
from actorcomm.testing.simulation import Result, Stuck, inject, now, simulate, sleep

__all__ = [
    "Freeze",
    "Kill",
    "Link",
    "Network",
    "Result",
    "SetLink",
    "Stuck",
    "inject",
    "now",
    "simulate",
    "sleep",
]
