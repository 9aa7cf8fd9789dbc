"""The user's program, which every rank runs. It yields operations to wait for, and seconds.

Each pass of its loop is a *round*: a sync, several calls in flight at once, in the job and in
groups, and an all-reduce that ends the step. An input says who gave it, and to which call.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from actorcomm.errors import ActorcommError, MembershipChanged, Mismatch

KINDS = ("all_reduce", "all_reduce", "in place", "all_gather", "broadcast", "reduce", "barrier")
KINDS += ("all_to_all", "mismatch")
SCOPES = {
    "job": lambda ranks: ranks,
    "evens": lambda ranks: ranks[::2],
    "odds": lambda ranks: ranks[1::2],
    "last two": lambda ranks: ranks[:-3:-1],
}


class Call(NamedTuple):
    round: int
    position: int
    kind: str
    ranks: tuple[int, ...]

    @property
    def tag(self):
        return 100 * self.round + self.position + 1

    @property
    def root(self):
        return self.ranks[self.tag % len(self.ranks)]


def draw_step(rng):
    scopes = rng.choice([["job"], [*SCOPES]])
    return [(rng.choice(KINDS), rng.choice(scopes)) for _ in range(rng.choice([0, 1, 2, 3]))]


def run_script(rank, comm):
    world, groups = rank.world, {}
    state = {"round": 0, "step": 0, "origin": rank.number, "history": 0}
    while True:
        world.oracle.syncs(rank, state)
        yield (sync := _seen(comm.sync(state)))
        state = sync.wait()
        world.oracle.has_synced(rank, state, comm.members)
        if state["step"] == len(world.steps):
            return
        yield world.lag(world.compute_s)
        in_groups = []
        for position, (kind, scope) in enumerate(world.steps[state["step"]]):
            call = Call(state["round"], position, kind, SCOPES[scope](comm.members))
            if scope == "job":
                _start(rank, comm, call)
            elif comm.rank in call.ranks:
                groups[call.ranks] = groups.get(call.ranks) or comm.group(call.ranks)
                in_groups.append(_start(rank, groups[call.ranks], call))
        yield from in_groups
        if world.closes_groups:
            while groups:
                groups.popitem()[1].close()
        state = {**state, "round": state["round"] + 1}
        try:
            for operation in in_groups:
                _wait(operation)
            last = Call(state["round"] - 1, 9, "in place", comm.members)
            yield (operation := _start(rank, comm, last))
            history = (31 * state["history"] + int(operation.wait()[0])) % 1_000_003
        except MembershipChanged:
            continue
        world.oracle.has_stepped(rank)
        state = {**state, "step": state["step"] + 1, "history": history}


def _start(rank, comm, call):
    x = np.array([1 << rank.number, call.tag])
    rank.world.moment("calls", rank, call)
    match call.kind:
        case "all_reduce":
            operation = comm.all_reduce(x)
        case "in place":
            operation = comm.all_reduce(x, out=x)
        case "all_gather":
            operation = comm.all_gather(x)
        case "broadcast":
            operation = comm.broadcast(x if comm.rank == call.root else None, call.root)
        case "reduce":
            operation = comm.reduce(x, call.root)
        case "all_to_all":
            operation = comm.all_to_all([x] * comm.size)
        case "barrier":
            operation = comm.barrier()
        case "mismatch":
            operation = comm.all_gather(x) if comm.rank == call.root else comm.all_reduce(x)
    done = partial(_report, rank, call, _seen(operation), x)
    if not operation._on_done(done):
        done()
    return operation


def _report(rank, call, operation, x):
    try:
        result = operation.wait()
    except ActorcommError as error:
        rank.world.oracle.has_raised(rank, call, error, x.tolist())
    else:
        rank.world.oracle.has_returned(rank, call, result, operation.contributors)


def _wait(operation):
    try:
        operation.wait()
    except Mismatch:
        return


def _seen(operation):
    operation._seen = True  # The rank may die before it waits.
    return operation
