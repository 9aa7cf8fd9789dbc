"""A supervisor of any number of like children: OTP's `simple_one_for_one`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from actorcomm.actors import policy
from actorcomm.actors.child import Child
from actorcomm.actors.ref import Ref
from actorcomm.actors.slot import Slot, stop_together
from actorcomm.actors.supervisor import Supervisor
from actorcomm.errors import InvalidArgument, Refuse


class Pool(Supervisor):
    """A supervisor that starts empty. `start_child(kwargs)`, or a call with them, adds a child.

    That is the `template` with those kwargs added, under its name and a number. One that ends for
    good is forgotten. When the pool stops, all stop together, by one deadline.
    """

    def __init__(
        self,
        template: Child,
        *,
        max_restarts: int = 1,
        period: float = 5.0,
        auto_shutdown: policy.AutoShutdown = "never",
    ) -> None:
        super().__init__([], max_restarts=max_restarts, period=period, auto_shutdown=auto_shutdown)
        self._check(template)
        self._template, self._numbers = template, itertools.count(1)

    async def _add(self, child: Any) -> Ref[Any]:
        if not isinstance(child, Mapping) or not all(isinstance(key, str) for key in child):
            error = InvalidArgument(f"a pool's child is given by a dict of kwargs; got {child!r}")
            raise Refuse("invalid", str(error)) from error
        name = f"{self._template.name}-{next(self._numbers)}"
        kwargs = {**self._template.kwargs, **child}
        return await super()._add(dataclasses.replace(self._template, name=name, kwargs=kwargs))

    async def _apply(self, verb: str, name: str) -> None:
        if verb not in ("terminate", "renew"):
            raise Refuse("pool", f"a pool keeps no stopped children, so it has none to {verb}")
        await super()._apply(verb, name)

    def _rest(self, slot: Slot) -> None:
        slot.retry = None
        del self._slots[slot.child.name]

    async def _stop_all(self) -> None:
        await stop_together(list(self._slots.values()), self._cell)
