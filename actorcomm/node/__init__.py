"""The node: the process that starts, watches and replaces the ranks of one host."""

from actorcomm.node.launch import run_node
from actorcomm.node.options import NodeOptions

__all__ = ["NodeOptions", "run_node"]
