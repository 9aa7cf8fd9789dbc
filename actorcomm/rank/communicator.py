"""What `connect()` gives the user."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np
import numpy.typing as npt

from actorcomm.actors import Supervisor
from actorcomm.arrays import values
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import NAMES, Array, by_name, name_of, native
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import bundles, collectives, exchanges, reductions, sparse
from actorcomm.comm.channel import Channel
from actorcomm.comm.collectives import check_member
from actorcomm.comm.operation import Operation, Receipt
from actorcomm.comm.plan import Call, Draft, Plan
from actorcomm.comm.procedure import Pending, Task
from actorcomm.comm.sync import Custody, check_shard
from actorcomm.compression.codec import Codec
from actorcomm.compression.reduction import CompressedReducer
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.rank.holdings import Restored
from actorcomm.rank.profiling import Profiling
from actorcomm.rank.saving import saving
from actorcomm.rank.tree import RankTree
from actorcomm.telemetry.stats import Stats
from actorcomm.transports.shared_arrays import shared_empty

State = TypeVar("State")
Work = TypeVar("Work")

MAX_TAG_CHARACTERS = 200


class Communicator:
    """This rank's part in the job, or in a group. All members make the same calls in one order.

    A call starts at once and returns an `Operation`. It commits on all survivors or raises on
    all. A call with a bad argument raises `InvalidArgument` at once, and `Mismatch` on the others.
    """

    def __init__(self, tree: RankTree, group: tuple[Channel, Custody] | None = None) -> None:
        self._tree, self._engine = tree, tree.engine
        if group is None:
            group = tree.engine.job, Custody(tree.engine, tree.welcome.late, tree.is_supervised)
            if tree.holdings.restored is not None:
                group[1].next_step = tree.holdings.restored.step + 1
        self._channel, self._custody = group
        self._rank = tree.engine.standing.member.rank
        keys = tree.holdings.keys_of(self._channel.group)
        self._compressed = CompressedReducer(
            lambda work: tree.ask("compressor", work), keys, tree.holdings.ledger
        )
        self._stateful_syncs = 0
        self._model_numbers = itertools.count(1)
        self._closed: str | None = None

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.members}>"

    @property
    def rank(self) -> int:
        """This rank's number in the job. It never changes, and a replacement takes it over."""
        return self._rank

    @property
    def members(self) -> tuple[int, ...]:
        """The ranks, as of the last `sync`."""
        return self._channel.ranks

    @property
    def size(self) -> int:
        """The number of `members`."""
        return len(self._channel.ranks)

    @property
    def index(self) -> int:
        """This rank's place in `members`. Shard data by it, since ranks can have gaps."""
        return self._channel.ranks.index(self._rank)

    @property
    def leader(self) -> int:
        """The first member."""
        return self._channel.ranks[0]

    @property
    def joined_late(self) -> bool:
        """Whether this process is a replacement, whose first operation must be `sync`."""
        return self._tree.welcome.late

    @property
    def restored(self) -> Restored | None:
        """What `connect(restore=...)` has found. A rank that has joined late has None."""
        return self._tree.holdings.restored

    @property
    def device(self) -> str:
        """Where this rank computes: "cpu", or "cuda:N" with N counted as CuPy and torch count."""
        return this_rank.activate()

    @property
    def tree(self) -> Supervisor:
        """The supervisor of this rank's communicator, compressor, optimizer and heartbeat."""
        return self._tree.supervisor

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        algorithm: str = "auto",
        codec: Codec | str | None = None,
        key: str | int | None = None,
        weight: float | None = None,
    ) -> Operation[Any]:
        """Combine all members' `x` by sum, mean, prod, min or max. All get the same bytes.

        `x` is an array, a number, or a list or dict of them. The result is a new one, or `out`,
        which may be `x`. A mean can give each member a `weight`. With a `codec`, `key` names the
        tensor whose error feedback carries over between calls.
        """
        if self._custody.out_of_step or self._closed:
            raise self._refusal("all_reduce")
        try:
            if codec is not None:
                pending = self._compressed.all_reduce(x, op, out, algorithm, codec, key, weight)
            elif weight is None and (
                type(x) is np.ndarray or not isinstance(x, bundles.CONTAINERS)
            ):
                return reductions.all_reduce(self._channel, x, op, out, algorithm)
            else:
                pending = bundles.all_reduce(x, op, out, algorithm, weight)
        except (InvalidArgument, MemoryError) as error:
            self._take_turn("all_reduce", error)
            raise
        return self._channel.submit(pending)

    def all_reduce_sparse(
        self, indices: Any, values: Any, op: str = "sum"
    ) -> Operation[tuple[Any, Any]]:
        """Combine rows by sum or mean, where `values[i]` belongs at row `indices[i]`.

        Indices may repeat, and their number may differ by member. The result is every member's
        indices, each once and in rising order, and their rows. A missing row counts as zeros.
        """
        return self._start("all_reduce_sparse", sparse.all_reduce_sparse, indices, values, op)

    def reduce(
        self, x: Any, root: int, op: str = "sum", *, algorithm: str = "auto"
    ) -> Operation[Any]:
        """Combine all members' `x` for rank `root`. The others get None."""
        return self._start_on((x,), reductions.reduce, x, root, op, algorithm, self._channel.ranks)

    def reduce_scatter(self, x: Any, op: str = "sum", *, algorithm: str = "auto") -> Operation[Any]:
        """Combine all members' `x`, and give each its `numpy.array_split` share of axis 0."""
        return self._start_on((x,), reductions.reduce_scatter, x, op, algorithm)

    def all_gather(self, x: Any, *, algorithm: str = "auto") -> Operation[Any]:
        """Stack all members' `x` into one array of shape `(contributors, *x.shape)`."""
        return self._start_on((x,), collectives.all_gather, x, algorithm)

    def all_gather_list(self, x: Any, *, algorithm: str = "auto") -> Operation[list[Any]]:
        """List all members' `x`, which may differ in shape and type."""
        return self._start_on((x,), collectives.all_gather_list, x, algorithm)

    def gather(self, x: Any, root: int) -> Operation[Any]:
        """Stack all members' `x` for rank `root`. The others get None."""
        return self._start_on((x,), collectives.gather, x, root, self._channel.ranks)

    def broadcast(self, x: Any, root: int, *, algorithm: str = "auto") -> Operation[Any]:
        """Give every member a copy of the `x` of rank `root`. The others may pass None.

        `x` is an array, a plain value, or dicts, lists and tuples of those.
        """
        ranks = self._channel.ranks
        return self._start_on((x,), collectives.broadcast, x, root, algorithm, self._rank, ranks)

    def scatter(self, parts: Collection[Any] | None, root: int) -> Operation[Any]:
        """Give each member its entry of the `parts` of rank `root`. The others may pass None."""
        ranks = self._channel.ranks
        return self._start_on(parts, collectives.scatter, parts, root, self._rank, ranks)

    def all_to_all(self, parts: Collection[Any]) -> Operation[list[Any]]:
        """Give each member its entry of `parts`, and list what each has given this one."""
        return self._start_on(parts, collectives.all_to_all, parts, self._channel.ranks)

    def barrier(self) -> Operation[None]:
        """Finish once all members have called it."""
        if self._custody.out_of_step or self._closed:
            raise self._refusal("barrier")
        barrier = exchanges.meeting("barrier()")
        return self._channel.all_reduce(barrier, NO_DATA, NO_DATA, lambda _: None)

    def send(self, x: Any, to: int, tag: int | str = 0) -> Operation[None]:
        """Put a copy of `x` in the inbox of rank `to`. It does not wait for a `recv`."""
        taker = check_member("to", to, self.members)
        checked, packed = self._check_tag("send", tag), values.pack(x, "x")
        return self._engine.post.send(self._channel.group, packed, taker, checked)

    def recv(self, source: int | None = None, tag: int | str = 0) -> Receipt[Any]:
        """Take the oldest message with this tag from rank `source`, or from any rank."""
        giver = None if source is None else check_member("source", source, self.members)
        return self._engine.post.recv(self._channel.group, giver, self._check_tag("recv", tag))

    def plan(self, calls: Mapping[str, Call]) -> Operation[Plan]:
        """Order and fuse these calls, and predict their times. Print the `Plan`, or run it."""

        def start(pending: Pending) -> Operation[Any]:
            return self._start("Plan.run", lambda: pending)

        return self._start("plan", lambda: Draft(calls, self.members, start).planning())

    def group(self, ranks: Iterable[int]) -> "Communicator":
        """A communicator over these ranks of the job, in this order. Only they call it.

        Nothing is sent, so a replacement may call it before its first `sync`.
        """
        if not isinstance(ranks, Iterable):
            raise InvalidArgument(f"ranks must be a list of ranks; got {ranks!r}")
        chosen = tuple(require_count("each of a group's ranks", rank, 0) for rank in ranks)
        if len(set(chosen)) < len(chosen) or self._rank not in chosen:
            raise InvalidArgument(
                f"a group must list each rank once, and only its members call group(); "
                f"rank {self._rank} called it with {chosen}"
            )
        standing = self._engine.standing
        known = {*standing.ranks_of(()), *standing.causes}
        if not self._custody.newcomer and (unknown := sorted(set(chosen) - known)):
            raise InvalidArgument(
                f"the job has no rank {unknown[0]}; it has {standing.ranks_of(())}"
            )
        return Communicator(self._tree, (self._engine.open_group(chosen), self._custody))

    def close(self) -> None:
        """End a group, once its pending operations are done. All its members must call it."""
        if not self._channel.group.ranks:
            raise InvalidArgument("only a group has close(); to leave the job, leave connect()")
        if self._closed is None:
            self._closed = "this group is closed; make another with group()"
            del self._tree.holdings.keys[self._channel.group]
            self._engine.close_group(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def sync(self, state: None = None, *, shard: object = None) -> Operation[Any]: ...
    @overload
    def sync(self, state: State, *, shard: object = None) -> Operation[State]: ...
    def sync(self, state: object = None, *, shard: object = None) -> Operation[Any]:
        """Mark the boundary between two steps, and return the state to go on with.

        It acknowledges lost ranks, admits replacements, and hands them the `state` of a live
        member with the same `shard`. The job's first one gives each shard its first member's.
        It never raises `MembershipChanged`, and raises `StateLost` if no holder lives.
        """
        if self._channel.group.ranks:
            raise InvalidArgument("sync() is of the whole job; call it on what connect() gave")
        if self._custody.must_knock:
            return self._sync(state, shard)
        return self._start("sync", self._sync, state, shard)

    def checkpoint(
        self, path: str | os.PathLike[str], state: object = None, *, keep: int | None = 3
    ) -> Operation[Path]:
        """Save groups, link costs, residuals and counters, for `connect(restore=path)`.

        `path` is a folder that all members share, and the result is the new checkpoint in it. The
        first member's `state` is saved too. The newest `keep` checkpoints stay, or with None all.
        """
        if self._channel.group.ranks:
            raise InvalidArgument(
                "checkpoint() is of the whole job; call it on what connect() gave"
            )
        holdings, step = self._tree.holdings, _step_in(state)
        return self._start("checkpoint", saving, self._engine, holdings, path, state, step, keep)

    def drain(self) -> None:
        """Leave the job at the next `sync` or trainer's step, which raises `Drained` on this rank.

        The others go on, and nothing raises there. Any thread or signal handler may call it.
        """
        self._engine.standing.drain()

    def shared_empty(self, shape: int | Iterable[int], dtype: npt.DTypeLike = np.float32) -> Array:
        """An array that peers on this host read directly, which saves `all_reduce` a copy."""
        lengths = shape if isinstance(shape, Iterable) else (shape,)
        checked = tuple(require_count("each length in shape", length, 0) for length in lengths)
        try:
            resolved = (
                by_name(dtype) if type(dtype) is str and dtype in NAMES else native(np.dtype(dtype))
            )
        except TypeError as error:
            raise InvalidArgument(f"dtype must be a numpy dtype; {error}") from None
        name_of(resolved)
        return shared_empty(checked, resolved)

    def stats(self, *, reset: bool = False) -> Stats:
        """What this rank has measured, in all its groups. After a `reset`, sums start anew."""
        return self._tree.gauges.stats(None, reset)

    def gather_stats(self) -> Operation[Stats]:
        """All members' `stats()` in one, which a diagnosis needs. It is a collective."""
        return self._start("gather_stats", self._tree.gauges.gathering, None)

    def profile(self, path: str | os.PathLike[str]) -> Profiling:
        """Trace all ranks within a `with` or `async with`, to a file for Perfetto. All call it.

        The leader's node writes the file, which is whole once the leader has left the block.
        """
        is_writer = self._rank == self.leader and not self._custody.newcomer
        return Profiling(self._tree.profiler, self._tree.perform, path, is_writer)

    def _start_on(
        self, arrays: Any, prepare: Callable[..., Task], *arguments: Any
    ) -> Operation[Any]:
        """`arrays` is the first argument, as a sequence. Plain ones can take a shortcut."""
        form: Any = (prepare, *arguments[1:])
        for array in arrays if type(arrays) in (tuple, list) else [arrays]:
            if type(array) is np.ndarray and array.flags.carray and array is not arrays:
                form += (array.dtype, array.shape)
            elif array is None and arguments[0] is None:
                arrays = (NO_DATA,)
            else:
                return self._start(prepare.__name__, prepare, *arguments)
        if not (self._custody.out_of_step or self._closed):
            try:
                hash(form)
            except TypeError:
                return self._start(prepare.__name__, prepare, *arguments)
            if operation := self._channel.repeat(form, arrays, prepare, *arguments):
                return operation
        return self._channel.start(
            self._prepare(prepare.__name__, prepare, *arguments), form, arrays
        )

    def _start(
        self, name: str, prepare: Callable[..., Task | Pending | Operation[Any]], *arguments: object
    ) -> Operation[Any]:
        work = self._prepare(name, prepare, *arguments)
        if isinstance(work, Task):
            return self._channel.start(work)
        return self._channel.submit(work) if isinstance(work, Pending) else work

    def _prepare(self, name: str, prepare: Callable[..., Work], *arguments: object) -> Work:
        if self._custody.out_of_step or self._closed:
            raise self._refusal(name)
        try:
            return prepare(*arguments)
        except (InvalidArgument, MemoryError) as error:
            self._take_turn(name, error)
            raise

    def _refusal(self, name: str) -> InvalidArgument:
        return InvalidArgument(
            f"{name}() cannot start: {self._closed or self._custody.out_of_step}"
        )

    def _take_turn(self, name: str, error: Exception) -> None:
        turn = exchanges.meeting(collectives.refusal(name, error))
        self._channel.all_reduce(turn, NO_DATA, NO_DATA)._seen = True

    def _check_tag(self, name: str, tag: object) -> int | str:
        if self._custody.out_of_step or self._closed:
            raise self._refusal(name)
        if isinstance(tag, str) and len(tag) <= MAX_TAG_CHARACTERS and tag.isprintable():
            return str(tag)
        if isinstance(tag, int | np.integer) and -(1 << 63) <= tag < 1 << 63:
            return int(tag)
        raise InvalidArgument(f"tag must be a 64-bit int or a short string; got {tag!r}")

    def _sync(self, state: object, shard: object) -> Operation[Any]:
        checked = check_shard(shard)
        if state is None:
            return self._custody.sync("sync()", None, checked, None)
        self._stateful_syncs += 1
        # Bad state should show long before a recovery needs it, without a cost in every step.
        if self._stateful_syncs > 1 and self._stateful_syncs.bit_count() == 1:
            values.outline_of(state, "state")
        return self._custody.sync("sync()", lambda: state, checked, state, step=_step_in(state))


def _step_in(state: object) -> int | None:
    step = state.get("step") if isinstance(state, dict) else None
    return step if type(step) is int and 0 <= step < 1 << 63 else None
