"""The node: the process that runs a supervision tree, and in it the ranks of one host."""

from actorcomm.node.launch import run_node
from actorcomm.node.options import NodeOptions

__all__ = ["NodeOptions", "run_node"]
