"""The nodes of a job on Ray, as its driver sees them.

The founder runs beside the driver, and has no ranks. As the oldest node it breaks ties, so the
job outlives any one worker. It also shows the job's notices, and says how the job ended.
"""

import inspect
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actorcomm.errors import JobFailed, Unavailable, count_of
from actorcomm.node.log_lines import STDERR
from actorcomm.protocol.orders import REFUSED
from actorcomm.ray.keeper import Keeper, Machine
from actorcomm.ray.placement import Resources, Share, demand_of, voters_needed
from actorcomm.spawning.child import POLL_S, ChildNode, Output, Report, show
from actorcomm.spawning.papers import Charter, Exit, Phase, Verdict

FIRST_NOTICE_S = 5.0
STOP_S = 15.0
LAST_RESULTS_S = 600.0


@dataclass(eq=False)
class _Berth:
    """A place for one node, and then for each of its replacements."""

    ranks: int
    keeper: Any = None
    call: Any = None  # that the keeper has yet to answer
    machine: Machine | None = None  # once Ray has placed the keeper
    restarts_used: int = 0
    is_due: bool = False  # for a replacement
    notice_at: float | None = None


class Fleet:
    """`charter` is the founder's."""

    def __init__(
        self, charter: Charter, task: bytes, per_rank: Resources, variables: Mapping[str, str]
    ) -> None:
        self._charter, self._per_rank, self._variables = charter, per_rank, variables
        self._task, self._host = ray.put(task), ray.util.get_node_ip_address()
        self._berths: list[_Berth] = []
        self._voters: list[ChildNode] = []
        self._exits: list[Exit] = []
        self._is_stopping = False

    def run(self, shares: Sequence[Share]) -> Report:
        try:
            self._voters.append(
                founder := ChildNode(self._charter, b"", self._variables, self._host)
            )
            self._joiner = replace(self._charter, join=(founder.address,), is_quiet=True)
            for ranks, machine in shares:
                self._berths.append(berth := _Berth(ranks))
                self._request(berth, machine)
            try:
                while not founder.has_ended:
                    self._attend()
                    self._replace_lost(founder.phase)
                    self._add_voters()
                self._require_placed(founder)
            except BaseException:
                self._stop(STOP_S)
                raise
            self._stop(LAST_RESULTS_S)
            verdict = founder.report().verdict
            if verdict.code == 0 and all(each.code for each in self._exits):
                raise JobFailed("the job has ended well, but all nodes with results were then lost")
            return Report(verdict, self._exits)
        finally:
            for voter in self._voters:
                voter.close()
            for berth in self._berths:
                self._release(berth)

    def _request(self, berth: _Berth, machine: str | None) -> None:
        """Plain actors: a placement group would take no replacement until it had room for all."""
        demand = demand_of(berth.ranks, self._per_rank)
        berth.keeper = ray.remote(
            num_cpus=demand.pop("CPU", 0),
            num_gpus=demand.pop("GPU", 0),
            resources=demand,
            scheduling_strategy=_strategy_for(machine),
            max_restarts=0,
        )(Keeper).remote()
        charter = replace(self._joiner, ranks=berth.ranks)
        berth.call = berth.keeper.start.remote(charter, self._task, self._variables)
        berth.notice_at = time.monotonic() + FIRST_NOTICE_S

    def _release(self, berth: _Berth) -> None:
        keeper, berth.keeper, berth.call, berth.machine = berth.keeper, None, None, None
        berth.notice_at = None
        if keeper is not None and ray.is_initialized():
            ray.kill(keeper)

    def _attend(self) -> None:
        calls = {berth.call: berth for berth in self._berths if berth.call is not None}
        if calls:
            ray.wait(list(calls), timeout=POLL_S)
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                self._hear(calls[call])
        for voter in self._voters:
            show(voter.read(0 if calls else POLL_S))
        for berth in self._berths:
            if berth.notice_at is not None and time.monotonic() > berth.notice_at:
                berth.notice_at = None
                _say(f"waiting for Ray to place {self._describe(berth)}")

    def _hear(self, berth: _Berth) -> None:
        try:
            answer = ray.get(berth.call)
        except ray.exceptions.RayError as error:
            self._lose(berth, str(error).strip())
            return
        if isinstance(answer, Machine):
            berth.machine, berth.notice_at = answer, None
        else:
            show(answer.outputs)
            if answer.report is not None:
                self._exits += answer.report.exits
                self._see_off(berth, answer.report.verdict)
                return
        # A broken connection is no death: Ray calls again until it knows.
        berth.call = berth.keeper.listen.options(max_task_retries=-1).remote(self._is_stopping)

    def _see_off(self, berth: _Berth, verdict: Verdict) -> None:
        if verdict.is_job_over:
            self._release(berth)
        else:  # Another node would be refused as well.
            self._lose(berth, "\n".join(verdict.last_words), is_final=verdict.code == REFUSED)

    def _lose(self, berth: _Berth, why: str, is_final: bool = False) -> None:
        machine = berth.machine
        self._release(berth)
        if self._is_stopping:
            return
        who = "a node" if machine is None else f"the node at {machine.host}"
        _say(f"{who} has ended: {why}")
        berth.is_due = not is_final and berth.restarts_used < self._charter.restarts
        if not berth.is_due and self._voters[0].phase == Phase.GATHERING:
            raise JobFailed(f"the job cannot start, since {who} has ended: {why}")
        if not berth.is_due and not is_final:
            _say(f"it is not replaced: restarts is {self._charter.restarts}")

    def _replace_lost(self, phase: Phase) -> None:
        """A job that runs without state could take the new ranks in only by starting again."""
        for berth in self._berths:
            if berth.is_due and (phase != Phase.RUNNING or self._charter.restart_all):
                berth.is_due, berth.restarts_used = False, berth.restarts_used + 1
                count = f"{berth.restarts_used} of {self._charter.restarts}"
                _say(f"replacing {self._describe(berth)} (restart {count})")
                self._request(berth, None)

    def _add_voters(self) -> None:
        """Where nodes share a machine, its loss would take several votes at once."""
        machines = [berth.machine.id for berth in self._berths if berth.machine is not None]
        if len(self._voters) < voters_needed(machines):
            self._voters.append(ChildNode(self._joiner, b"", self._variables, self._host))

    def _require_placed(self, founder: ChildNode) -> None:
        waiting = [berth for berth in self._berths if berth.keeper and berth.machine is None]
        if waiting and founder.phase == Phase.GATHERING and founder.report().verdict.code == 1:
            wanted = demand_of(self._charter.start_ranks or 0, self._per_rank)
            has = {name: ray.cluster_resources().get(name, 0) for name in wanted}
            others = f", and {len(waiting) - 1} more" if len(waiting) > 1 else ""
            raise Unavailable(
                f"in {self._charter.join_timeout:g} s, Ray found no place for "
                f"{self._describe(waiting[0])}{others}. The job needs {_list(wanted)}, and the "
                f"cluster has {_list(has)}, used or not. Ask for less, lower ranks_per_node, add "
                "machines, or raise join_timeout."
            )

    def _stop(self, patience: float) -> None:
        """Take the last output and results. A node that has come too late is still searching."""
        self._is_stopping, deadline = True, time.monotonic() + patience
        for voter in self._voters:
            voter.stop()
        for berth in self._berths:
            if berth.machine is None:
                self._release(berth)
        while any(berth.keeper for berth in self._berths) or not self._voters[0].has_ended:
            if time.monotonic() > deadline:
                _say(f"gave up on the nodes that have not answered in {patience:g} s")
                return
            self._attend()

    def _describe(self, berth: _Berth) -> str:
        count = count_of(berth.ranks, "rank")
        return f"a node of {count}, with {_list(demand_of(berth.ranks, self._per_rank))}"


def _strategy_for(machine: str | None) -> object:
    """Without Ray's private option, an actor would wait for a busy machine beside a free one."""
    if machine is None:
        return "SPREAD"
    if "_spill_on_unavailable" not in inspect.signature(NodeAffinitySchedulingStrategy).parameters:
        _say(f"Ray {ray.__version__} cannot just prefer a machine, so it chooses one itself")
        return "SPREAD"
    return NodeAffinitySchedulingStrategy(machine, soft=True, _spill_on_unavailable=True)


def _list(resources: Resources) -> str:
    return (
        " and ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"
    )


def _say(text: str) -> None:
    lines = "".join(f"[ray] {line}\n" for line in text.splitlines())
    show([Output(STDERR, lines.encode(errors="replace"))])
