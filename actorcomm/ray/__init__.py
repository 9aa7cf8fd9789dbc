"""Jobs on a Ray cluster. Ray finds the machines, and our own nodes supervise the ranks."""

from actorcomm.ray.launch import run

__all__ = ["run"]
