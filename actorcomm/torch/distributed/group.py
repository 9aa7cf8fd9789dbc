"""A process group: torch's methods, each turned into calls of a `Communicator`.

The methods' names, and the forms that their arguments come in, are torch's.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from actorcomm.comm.operation import Operation
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.torch.distributed import moves, reductions
from actorcomm.torch.distributed.errors import Refused
from actorcomm.torch.distributed.session import Session
from actorcomm.torch.distributed.work import Work

NAME = "actorcomm"

Call = Callable[..., Operation[Any]]
Tensors = Sequence[Any]


def create_group(place: Any, options: object) -> "Group":
    """What torch calls in `init_process_group`, and on the members in `new_group`."""
    ranks = list(place.global_ranks_in_group or range(place.group_size))
    rank, seconds = ranks[place.group_rank], place.timeout.total_seconds()
    if (session := Session.current) is None:
        if dist.is_initialized() and len(ranks) < dist.get_world_size():
            raise InvalidArgument(
                f'the first group on "{NAME}" must have all ranks; '
                f'call new_group(backend="{NAME}") before this one, and keep it'
            )
        session = Session(place.store, rank, len(ranks), seconds, options)
    elif options is not None:
        raise InvalidArgument(f'pg_options hold for all groups on "{NAME}"; give them to the first')
    return Group(session, ranks, place)


class Group(dist.ProcessGroup):  # type: ignore[misc]
    # torch asks these of the backend for a device, and this group is its own.
    supports_splitting = supports_coalescing = supports_shrinking = False

    def __init__(self, session: Session, ranks: Sequence[int], place: Any) -> None:
        super().__init__(place.group_rank, place.group_size)
        self.comm, self._session = session.open_group(ranks), session
        self._store, self._seconds = place.store, place.timeout.total_seconds()
        self._name, self._description = place.group_id, ""
        self._is_shut_down = False
        self._coalesced: list[Work] | None = None

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        tensors, how = _listed(tensors), _reduce_op(opts, op)
        calls = [(_only(tensors), how)]
        return self.start(reductions.all_reduce, calls, tensors, _timeout(opts, timeout))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        calls = [(tensor, _reduce_op(opts)) for tensor in tensors]
        return self.start(reductions.all_reduce, calls, list(tensors), _timeout(opts))

    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None, timeout: Any = None) -> Work:
        tensors = _listed(tensors)
        calls = [(_only(tensors), _root(opts), _reduce_op(opts, op))]
        return self.start(reductions.reduce, calls, tensors, _timeout(opts, timeout))

    def reduce_scatter(
        self, outputs: Any, tensors: Tensors, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        outputs = _listed(outputs)
        calls = [(_only(outputs), _inner(tensors), _reduce_op(opts, op))]
        return self.start(reductions.reduce_scatter, calls, outputs, _timeout(opts, timeout))

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        calls = [(*pair, _reduce_op(opts)) for pair in zip(outputs, tensors, strict=True)]
        return self.start(reductions.reduce_scatter_single, calls, list(outputs), _timeout(opts))

    def broadcast(self, tensors: Any, opts: Any = 0, timeout: Any = None) -> Work:
        tensors = _listed(tensors)
        calls = [(_only(tensors), _root(opts))]
        return self.start(moves.broadcast, calls, tensors, _timeout(opts, timeout))

    def allgather(
        self, outputs: Tensors, tensors: Any, opts: Any = None, timeout: Any = None
    ) -> Work:
        calls = [(_inner(outputs), _only(_listed(tensors)))]
        return self.start(moves.all_gather, calls, _inner(outputs), _timeout(opts, timeout))

    def allgather_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        """`outputs` has a list for each rank."""
        if any(len(row) != len(tensors) for row in outputs):
            raise InvalidArgument(f"each list of outputs must have {len(tensors)} tensors")
        calls = [([row[place] for row in outputs], each) for place, each in enumerate(tensors)]
        every = [output for row in outputs for output in row]
        return self.start(moves.all_gather, calls, every, _timeout(opts))

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.start(moves.all_gather_single, [(output, tensor)], [output], _timeout(opts))

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        calls = list(zip(outputs, tensors, strict=True))
        return self.start(moves.all_gather_single, calls, list(outputs), _timeout(opts))

    def gather(self, outputs: Tensors, tensors: Any, opts: Any = 0, timeout: Any = None) -> Work:
        calls = [(_inner(outputs), _only(_listed(tensors)), _root(opts))]
        return self.start(moves.gather, calls, _inner(outputs), _timeout(opts, timeout))

    def scatter(self, outputs: Any, tensors: Tensors, opts: Any = 0, timeout: Any = None) -> Work:
        outputs = _listed(outputs)
        calls = [(_only(outputs), _inner(tensors), _root(opts))]
        return self.start(moves.scatter, calls, outputs, _timeout(opts, timeout))

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        return self.start(moves.all_to_all, [(outputs, tensors)], list(outputs), _timeout(opts))

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        calls = [(output, tensor, output_split_sizes, input_split_sizes)]
        return self.start(moves.all_to_all_single, calls, [output], _timeout(opts, timeout))

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return self.start(moves.barrier, [()], [], _timeout(opts, timeout))

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        sending = moves.send(self.comm, _only(tensors), to, tag)
        self._session.deadlines.watch(sending, self._seconds, None)
        return self._work([sending], list(tensors), self._seconds)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        receiving = moves.recv(self.comm, _only(tensors), source, tag)
        return self._work([receiving], list(tensors), self._seconds)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # The names that torch had before 2.13, by which other libraries still call them.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def start(
        self,
        call: Call,
        calls: Iterable[tuple[Any, ...]],
        outputs: Any,
        seconds: float | None = None,
    ) -> Work:
        """Make a collective call with each tuple of arguments."""
        comm, operations, seconds = self.comm, [], seconds or self._seconds
        if self._is_shut_down:
            raise InvalidArgument("this process group has been destroyed; make another")
        for arguments in calls:
            try:
                operation = call(comm, *arguments)
            except Refused as error:
                comm._take_turn(call.__name__, error)
                raise
            self._session.deadlines.watch(operation, seconds, comm._channel)
            operations.append(operation)
        return self._work(operations, outputs, seconds)

    def shutdown(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = True
            self._session.close_group(self.comm)

    def abort(self) -> None:
        if self.comm._channel.newest() is not None:
            self._session.give_up(Disconnected("a process group was aborted during a call"))
        self.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: object) -> Self:
        return self

    def _start_coalescing(self, device: object) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: object) -> Work:
        works, self._coalesced = self._coalesced or [], None
        operations = [operation for work in works for operation in work.operations]
        outputs = [output for work in works for output in work.outputs]
        return self._work(operations, outputs, self._seconds)

    def _work(self, operations: Sequence[Operation[Any]], outputs: Any, seconds: float) -> Work:
        for operation in operations:
            operation._seen = True  # torch lets a call go without a wait.
        work = Work(self._session, operations, outputs, seconds)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _only(entries: Sequence[Any]) -> Any:
    if len(entries) != 1:
        raise InvalidArgument(f"a rank has one device, so pass a list of one; got {len(entries)}")
    return entries[0]


def _inner(tensors: Tensors) -> list[Any]:
    """A list with a tensor for each rank, which may come inside a list of one."""
    is_bare = not tensors or isinstance(tensors[0], torch.Tensor)
    return list(tensors if is_bare else _only(tensors))


# The next three take an object of options, or in torch's short forms the value itself.


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts))


def _reduce_op(opts: Any, op: Any = None) -> Any:
    chosen = getattr(opts, "reduceOp", opts if op is None else op)
    if type(chosen) is dist.ReduceOp:
        return chosen
    return dist.ReduceOp(chosen if isinstance(chosen, dist.ReduceOp) else dist.ReduceOp.SUM)


def _timeout(opts: Any, timeout: Any = None) -> float | None:
    chosen = getattr(opts, "timeout", opts if timeout is None else timeout)
    seconds = chosen.total_seconds() if isinstance(chosen, timedelta) else 0
    return seconds if seconds > 0 else None
