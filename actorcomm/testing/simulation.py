"""`simulate()`, and the functions that a rank can call inside it."""

import random
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from actorcomm.actors.platform import this_thread
from actorcomm.errors import ActorcommError, InvalidArgument, require_count, require_number
from actorcomm.protocol.coordinator import MAX_RANKS
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import Member
from actorcomm.rank.connect import leave_open_connections
from actorcomm.rank.venue import assigned_venue
from actorcomm.spawning.program import ConnectOptions, as_program
from actorcomm.testing.courier import PostOffice
from actorcomm.testing.fabric import Fabric
from actorcomm.testing.faults import Fault, Freeze, SetLink
from actorcomm.testing.network import Network
from actorcomm.testing.node import Node
from actorcomm.testing.process import Process
from actorcomm.testing.scheduler import Scheduler
from actorcomm.testing.venue import SimulatedVenue
from actorcomm.testing.whereabouts import describe

MAX_QUOTED_LOG_LINES = 10


class Stuck(ActorcommError):
    """A simulated job did not end: a rank waits for ever, or the job needs more `time_limit`."""


@dataclass(frozen=True)
class Result:
    """How a simulated job went."""

    values: dict[int, Any]  # what `fn` returned, by rank; one that stayed dead is left out
    seconds: float  # virtual
    bytes_sent: int  # from rank to rank, headers included
    bytes_between_nodes: int  # the part of that which left its node
    log: tuple[str, ...]  # what the node would have printed
    exit_code: int  # of `actorcomm run`


def simulate(
    fn: Callable[..., Any],
    n: int | Sequence[int],
    *,
    network: Network | None = None,
    faults: Iterable[Fault] = (),
    restarts: int = 3,
    seed: int = 0,
    time_limit: float = 3600.0,
    **options: Unpack[ConnectOptions],
) -> Result:
    """Run `fn` on every rank of a job in this process. The same seed gives the same run.

    `n` is a count of ranks, or one for each node. `fn` is blocking or async. It either takes a
    communicator, which `connect(**options)` opens, or takes nothing and connects by itself.
    A rank's uncaught exception is raised here, and so is `Stuck` at `time_limit` virtual seconds.
    """
    if isinstance(this_thread.platform, Process):
        raise InvalidArgument("simulate() cannot be called inside a simulation")
    if not isinstance(network := network or Network(), Network):
        raise InvalidArgument(f"network must be an actorcomm.testing.Network; got {network!r}")
    if not isinstance(faults, Iterable):
        raise InvalidArgument(f"faults must be a list, such as [Kill(1, at=0.5)]; got {faults!r}")
    nodes = _node_of_each(n)
    simulation = _Simulation(
        as_program(fn, options, "simulate"),
        Job(len(nodes), require_count("restarts", restarts, 0), nodes),
        network,
        random.Random(require_count("seed", seed, 0)),
        require_number("time_limit", time_limit, 0, above=True),
    )
    return simulation.run(list(faults))


def now() -> float:
    """The virtual seconds since the simulation began."""
    return _this_process("now").scheduler.now


def sleep(seconds: float) -> None:
    """Block this rank for that much virtual time. It stands for compute, which itself is free."""
    _this_process("sleep").scheduler.park(require_number("seconds", seconds, 0))


def inject(fault: Fault) -> None:
    """Add a fault from inside a rank. A call that kills its own rank does not return."""
    process = _this_process("inject")
    _simulations[process.scheduler].inject(fault)
    if process.owner.is_stopped:
        process.scheduler.park(0)


_simulations: dict[Scheduler, "_Simulation"] = {}  # that are running


def _this_process(name: str) -> Process:
    if not isinstance(process := this_thread.platform, Process):
        raise InvalidArgument(f"{name}() works only inside a rank that simulate() runs")
    return process


def _node_of_each(ranks: object) -> list[int]:
    if isinstance(ranks, Iterable) and not isinstance(ranks, str):
        counts = [require_count("each node's count of ranks", count, 1) for count in ranks]
    else:
        counts = [require_count("the number of ranks", ranks, 1)]
    if not 1 <= sum(counts) <= MAX_RANKS:
        raise InvalidArgument(f"a job has 1 to {MAX_RANKS} ranks; got {sum(counts)}")
    return [node for node, count in enumerate(counts) for _ in range(count)]


class _Simulation:
    def __init__(
        self,
        program: Callable[[], Any],
        job: Job,
        network: Network,
        rng: random.Random,
        time_limit: float,
    ) -> None:
        self._program, self._job, self._rng, self._time_limit = program, job, rng, time_limit
        self._scheduler = scheduler = Scheduler(time_limit)
        self._fabric = Fabric(network, job.nodes, scheduler)
        self._node = Node(job, scheduler, self._fabric, rng, self._main, self._after_exit)
        self._offices: dict[int, PostOffice] = {}
        self._values: dict[int, Any] = {}
        self._errors: dict[Member, BaseException] = {}
        for nodes in network.pairs:
            self._check_nodes(nodes)

    def run(self, faults: list[Fault]) -> Result:
        self._node.start()
        for fault in faults:
            self.inject(fault)
        _simulations[self._scheduler] = self
        try:
            self._scheduler.run()
            return self._conclude()
        finally:
            for process in self._node.processes.values():
                process.is_killed |= not process.has_exited
                process.owner.is_stopped = True
            self._scheduler.unwind()
            del _simulations[self._scheduler]

    def inject(self, fault: Fault) -> None:
        if not isinstance(fault, Fault):
            raise InvalidArgument(f"a fault must be a Kill, a Freeze or a SetLink; got {fault!r}")
        if isinstance(fault, SetLink):
            self._check_nodes(fault.nodes)
        elif fault.rank >= self._job.size:
            raise InvalidArgument(f"{fault} names no rank; the last is {self._job.size - 1}")
        if fault.at > self._scheduler.now:
            self._scheduler.at(fault.at, partial(self._strike, fault))
        else:
            self._strike(fault)

    def _check_nodes(self, nodes: tuple[int, int]) -> None:
        if max(nodes) > (last := self._job.nodes[-1]):
            raise InvalidArgument(f"there is no link {nodes}; the last node is {last}")

    def _strike(self, fault: Fault) -> None:
        if isinstance(fault, SetLink):
            self._fabric.set_link(fault.nodes, fault.link)
            return
        process = self._node.newest[fault.rank]
        if isinstance(fault, Freeze):
            self._node.freeze(process, fault.seconds)
        elif fault.during is None:
            self._node.kill(process)
        else:
            left = self._rng.randrange(fault.during)
            process.exchanges_to_live = min(left, process.exchanges_to_live)

    def _main(self, process: Process) -> None:
        if process.is_killed:
            return
        venue = SimulatedVenue(process, self._node, self._fabric, self._offices, self._rng)
        assigned_venue.set(venue)
        code, value, error = 0, None, None
        try:
            try:
                value = self._program()
            finally:
                leave_open_connections(sys.exception())
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException as uncaught:
            code, error = 1, uncaught
        if self._scheduler.is_over:
            return
        if error is not None:
            self._errors[process.member] = error
        elif not code:
            self._values[process.member.rank] = value
        self._node.exit(process, code)

    def _after_exit(self) -> None:
        # The rank that failed first may still be leaving when its peers have failed for lack of it.
        is_leaving = any(each.crashed and each.code is None for each in self._job.failures)
        if self._job.ended or (self._errors and not is_leaving):
            self._scheduler.is_over = True

    def _conclude(self) -> Result:
        job, fabric, seconds = self._job, self._fabric, self._scheduler.now
        if self._errors:
            in_order = [*(failure.member for failure in job.failures), *self._errors]
            member = next(member for member in in_order if member in self._errors)
            error = self._errors[member]
            error.add_note(self._with_log(f"raised on simulated rank {member.rank}"))
            raise error
        if not job.ended:
            limit = f"time_limit ({self._time_limit:g} virtual seconds)"
            where = describe(p for p in self._node.processes.values() if not p.has_exited)
            raise Stuck(self._with_log(f"the job did not end within {limit}.\n{where}"))
        values, log = dict(sorted(self._values.items())), tuple(self._node.log)
        sent = fabric.bytes_sent, fabric.bytes_between_nodes
        return Result(values, seconds, *sent, log, job.exit_code)

    def _with_log(self, text: str) -> str:
        lines = self._node.log[-MAX_QUOTED_LOG_LINES:]
        return "\n".join([text, *(f"[node] {line}" for line in lines)])
