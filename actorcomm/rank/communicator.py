"""What `connect()` gives the user."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from actorcomm.actors import Supervisor
from actorcomm.arrays import values
from actorcomm.arrays.dtypes import Array, name_of, native
from actorcomm.comm import collectives
from actorcomm.comm.operation import Operation
from actorcomm.comm.sync import Custody, check_shard
from actorcomm.compression.codec import Codec
from actorcomm.compression.reduction import CompressedReducer
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.rank.tree import RankTree
from actorcomm.transports.memory import shared_empty

State = TypeVar("State")


class Communicator:
    """This rank's part in the job. Every member must make the same calls in the same order.

    A call starts at once and returns an `Operation`. It commits on all survivors or raises on
    all. A call with a bad argument raises `InvalidArgument` at once, and `Mismatch` on the others.
    """

    def __init__(self, tree: RankTree) -> None:
        self._tree, self._engine = tree, tree.engine
        self._custody = Custody(tree.engine, newcomer=tree.welcome.late)
        self._compressed = CompressedReducer(tree.engine, lambda m: tree.ask("compressor", m))
        self._stateful_syncs = 0
        self._model_numbers = itertools.count(1)

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.members}>"

    @property
    def rank(self) -> int:
        """This rank's number. It never changes, and a replacement takes it over."""
        return self._engine.member.rank

    @property
    def members(self) -> tuple[int, ...]:
        """The job's ranks, as of the last `sync`."""
        return tuple(member.rank for member in self._engine.members)

    @property
    def size(self) -> int:
        return len(self._engine.members)

    @property
    def index(self) -> int:
        """This rank's place in `members`. Shard data by it, since ranks can have gaps."""
        return self._engine.members.index(self._engine.member)

    @property
    def leader(self) -> int:
        """The first member."""
        return self._engine.members[0].rank

    @property
    def joined_late(self) -> bool:
        """Whether this process is a replacement, whose first operation must be `sync`."""
        return self._tree.welcome.late

    @property
    def tree(self) -> Supervisor:
        """The supervisor of this rank's communicator, compressor, optimizer and heartbeat."""
        return self._tree.supervisor

    def all_reduce(
        self,
        x: Array | complex | np.generic,
        op: str = "sum",
        *,
        out: Array | None = None,
        codec: Codec | str | None = None,
        key: str | int | None = None,
    ) -> Operation[Any]:
        """Combine all members' `x` by sum, mean, prod, min or max. All get the same bytes.

        The result is a new array, or `out`, which may be `x`. With a `codec`, `key` names the
        tensor whose error feedback carries over between calls.
        """
        if self._custody.out_of_step:
            raise InvalidArgument(f"all_reduce() cannot start: {self._custody.out_of_step}")
        try:
            if codec is None:
                return collectives.all_reduce(self._engine, x, op, out)
            return self._compressed.all_reduce(x, op, out, codec, key)
        except InvalidArgument as error:
            collectives.refuse(self._engine, "all_reduce", error)
            raise

    def all_gather(self, x: Array | complex | np.generic) -> Operation[Array]:
        """Stack all members' `x` into one array of shape `(contributors, *x.shape)`."""
        return self._start("all_gather", collectives.all_gather, self._engine, x)

    def broadcast(self, x: object, root: int) -> Operation[Any]:
        """Give every member a copy of the `x` of rank `root`. The others may pass None.

        `x` is an array, a plain value, or dicts, lists and tuples of those.
        """
        return self._start("broadcast", collectives.broadcast, self._engine, x, root)

    def barrier(self) -> Operation[None]:
        """Finish once all members have called it."""
        return self._start("barrier", collectives.barrier, self._engine)

    def sync(self, state: State | None = None, *, shard: object = None) -> Operation[State]:
        """Mark the boundary between two steps, and return the state to go on with.

        It acknowledges lost ranks, admits replacements, and hands them the `state` of a live
        member with the same `shard`. The job's first one gives each shard its first member's.
        It never raises `MembershipChanged`, and raises `StateLost` if no holder lives.
        """
        if self._custody.must_knock:
            return self._sync(state, shard)
        return self._start("sync", self._sync, state, shard)

    def shared_empty(self, shape: int | Iterable[int], dtype: npt.DTypeLike = np.float32) -> Array:
        """An array that peers on this host read directly, which saves `all_reduce` a copy."""
        lengths = shape if isinstance(shape, Iterable) else (shape,)
        checked = tuple(require_count("each length in shape", length, 0) for length in lengths)
        try:
            resolved = native(np.dtype(dtype))
        except TypeError as error:
            raise InvalidArgument(f"dtype must be a numpy dtype; {error}") from None
        name_of(resolved)
        return shared_empty(checked, resolved)

    def _start(
        self, name: str, collective: Callable[..., Operation[Any]], *arguments: object
    ) -> Operation[Any]:
        if self._custody.out_of_step:
            raise InvalidArgument(f"{name}() cannot start: {self._custody.out_of_step}")
        try:
            return collective(*arguments)
        except InvalidArgument as error:
            collectives.refuse(self._engine, name, error)
            raise

    def _sync(self, state: object, shard: object) -> Operation[Any]:
        checked = check_shard(shard)
        if state is None:
            return self._custody.sync("sync()", None, checked, None)
        self._stateful_syncs += 1
        # Bad state should show long before a recovery needs it, without a cost in every step.
        if self._stateful_syncs > 1 and self._stateful_syncs.bit_count() == 1:
            values.pack(state, "state")
        return self._custody.sync("sync()", lambda: state, checked, state)
