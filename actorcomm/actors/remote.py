"""What actors need in order to reach other nodes. `cluster` provides it."""

from collections.abc import Callable
from typing import Any, Protocol

from actorcomm.actors.ref import Ref
from actorcomm.actors.signals import NodeDown, NodeUp


class Remote(Protocol):
    """It runs on the loop of the tree that it serves."""

    def lookup(self, node: str, path: str) -> Ref[Any]:
        """It does not wait: the first use of a node opens the connection."""

    def watch_node(
        self, node: str, notify: Callable[[NodeUp | NodeDown], None]
    ) -> Callable[[], None]:
        """Tell of the node's present state once that is known, and then of each change.

        Returns what ends that.
        """
