"""How a supervisor is told to start, restart and stop one child."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from actorcomm.actors.actor import Builder
from actorcomm.errors import InvalidArgument, require_choice, require_count, require_number

Restart = Literal["permanent", "transient", "temporary"]
RESTARTS = ("permanent", "transient", "temporary")


@dataclass(frozen=True, slots=True)
class Child:
    """An actor under a supervisor, built as `actor(**kwargs)` at every start.

    A permanent child is restarted after any exit, a transient one after a crash or a kill, and a
    temporary one never. `shutdown` is how many seconds it gets to stop before it is killed: by
    default 5 for an actor, and no limit for a supervisor. With 0 it is killed at once.

    The end of a `significant` one can end its supervisor. With `backoff`, a restart waits for that
    many seconds, and each next one for twice as long, up to `max_backoff`. `mailbox` is how many
    messages may wait for it.
    """

    name: str
    actor: Builder
    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    restart: Restart = "permanent"
    shutdown: float | None = None
    significant: bool = False
    backoff: float = 0.0
    max_backoff: float = 30.0
    mailbox: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        if not callable(self.actor):
            raise InvalidArgument(
                f"child {self.name!r} needs an Actor class, not an instance, so that it can be "
                f"built again at each restart; got {self.actor!r}"
            )
        if not isinstance(self.kwargs, Mapping):
            raise InvalidArgument(f"kwargs must be a dict; got {self.kwargs!r}")
        require_choice("restart", self.restart, RESTARTS)
        if self.significant and self.restart == "permanent":
            raise InvalidArgument(
                f"child {self.name!r} is permanent, so it never ends and cannot be significant; "
                "make it transient or temporary"
            )
        if self.shutdown is not None:
            require_number("shutdown", self.shutdown, 0)
        require_number("max_backoff", self.max_backoff, require_number("backoff", self.backoff, 0))
        if self.mailbox is not None:
            require_count("mailbox", self.mailbox, 1)


def check_name(name: object) -> None:
    """Names that begin with "#" are the runtime's own."""
    if not isinstance(name, str) or name[:1] in "#" or set(name) & set("/@"):
        raise InvalidArgument(
            f"a child's name must be text without '/' or '@', and not begin with '#'; got {name!r}"
        )
