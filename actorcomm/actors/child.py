"""How a supervisor is told to start, restart and stop one child."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from actorcomm.actors.actor import Actor
from actorcomm.errors import InvalidArgument, require_choice, require_number

Restart = Literal["permanent", "transient", "temporary"]


@dataclass(frozen=True, slots=True)
class Child:
    """An actor under a supervisor, built as `actor(**kwargs)` at every start.

    A permanent child is restarted after any exit, a transient one after a crash or a kill, and a
    temporary one never. `shutdown` is how many seconds it gets to stop before it is killed: by
    default 5 for an actor, and no limit for a supervisor. With 0 it is killed at once.
    """

    name: str
    actor: Callable[..., Actor[Any]]
    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    restart: Restart = "permanent"
    shutdown: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or set(self.name) & set("/@"):
            raise InvalidArgument(
                f"a child's name must be text without '/' or '@'; got {self.name!r}"
            )
        if not callable(self.actor):
            raise InvalidArgument(
                f"child {self.name!r} needs an Actor class, not an instance, so that it can be "
                f"built again at each restart; got {self.actor!r}"
            )
        require_choice("restart", self.restart, ("permanent", "transient", "temporary"))
        if self.shutdown is not None:
            require_number("shutdown", self.shutdown, 0)
