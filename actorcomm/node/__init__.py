"""The node: the process that starts, watches and replaces the ranks of one host."""

from actorcomm.node.launch import run_ranks

__all__ = ["run_ranks"]
