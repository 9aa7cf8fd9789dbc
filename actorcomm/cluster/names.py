"""The paths by which other nodes know this one's actors."""

import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from actorcomm.actors import Ref, Supervisor
from actorcomm.actors.cell import Cell
from actorcomm.actors.local import LocalRef
from actorcomm.errors import InvalidArgument

ADMIN = "#admin"  # the actor by which a node is operated
MAX_PATH_LENGTH = 1024
MAX_NODE_LENGTH = 255
MAX_CACHED = 4096


def require_path(path: object) -> str:
    if not (isinstance(path, str) and len(path) <= MAX_PATH_LENGTH and path.isprintable()):
        raise InvalidArgument(
            f"an actor on another node needs a name of at most {MAX_PATH_LENGTH:,} printable "
            f"characters, such as pool/worker; got {path!r:.80}"
        )
    return path


def require_node(name: object) -> str:
    is_text = isinstance(name, str) and 0 < len(name) <= MAX_NODE_LENGTH and name.isprintable()
    if not is_text or set(str(name)) & set("@:/"):
        raise InvalidArgument(
            f"a node's name has 1 to {MAX_NODE_LENGTH} printable characters, and none of @ : /; "
            f"got {name!r:.80}"
        )
    return str(name)


class Names:
    """A path counts from `top`, or begins with "#": a service, or a root that was sent away."""

    def __init__(self) -> None:
        self.top: Supervisor | None = None
        self.services: Mapping[str, Ref[Any]] = {}
        self._roots: weakref.WeakValueDictionary[str, Cell] = weakref.WeakValueDictionary()
        self._tokens: weakref.WeakKeyDictionary[Cell, str] = weakref.WeakKeyDictionary()
        self._cached: dict[str, LocalRef[Any]] = {}

    def find(self, path: str) -> LocalRef[Any] | None:
        if (ref := self._cached.get(path)) is not None:
            return ref
        parts = tuple(path.split("/")) if path else ()
        if parts and isinstance(service := self.services.get(parts[0]), LocalRef):
            return LocalRef(service.root, (*service.path, *parts[1:]))
        if parts and (root := self._roots.get(parts[0])) is not None:
            return LocalRef(root, parts[1:])
        if (root := getattr(self.top, "_cell", None)) is None:
            return None
        ref = LocalRef(root, parts)
        if ref.find() is not None:
            if len(self._cached) >= MAX_CACHED:
                self._cached.clear()
            self._cached[path] = ref
        return ref

    def path_of(self, ref: LocalRef[Any]) -> str:
        """From any thread."""
        if ref.root.actor is self.top:
            return require_path("/".join(ref.path))
        for name, service in self.services.items():
            if service == ref:
                return name
        # Random, so that it never leads to another actor after the node has restarted.
        token = self._tokens.setdefault(ref.root, f"#{secrets.token_hex(8)}")
        self._roots[token] = ref.root
        return require_path("/".join((token, *ref.path)))
