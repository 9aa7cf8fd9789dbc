"""What the soak's ranks run: steps of several operations in flight, each checked against numpy.

It works in the job's folder. While the file `hurry` exists it does not rest between steps, and
`stop` ends the job. The signal SIGRTMIN + i kills the actor `ACTORS[i]`.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import actorcomm as ac
from tests.soak import history

ACTORS = ("communicator", "heartbeat", "compressor", "optimizer")
ACTOR_SIGNALS = [signal.SIGRTMIN + place for place in range(len(ACTORS))]
REST_S = 0.4
SMALL, LARGE, HUGE = 7, 30_011, 400_009  # elements; every eighth step has the huge size
PERIOD = 1021  # With values below this, every sum is exact in float32.
UNTOUCHED = -1

_CYCLE = np.resize(np.arange(PERIOD, dtype=np.float32), HUGE + PERIOD)
_WHO = "{ACTORCOMM_RANK}.{ACTORCOMM_INCARNATION}.{pid}"


def note(event, **fields):
    history.append(Path(), event, who=_WHO.format(**os.environ, pid=os.getpid()), **fields)


def data(step, salt, size, rank):
    start = (rank * 131 + step * 17 + salt * 251) % PERIOD
    return _CYCLE[start : start + size].copy()


def digest(array):
    return zlib.crc32(np.ascontiguousarray(array))


class Call:
    """One operation under way. `given(rank)` is any rank's input."""

    def __init__(self, name, among, given, start, expect, out=None):
        self._name, self._given, self._expect = name, given, expect
        self._members, self._rank = among.members, among.rank
        self._x = given(among.rank)
        self._out = {"in place": self._x, "apart": np.full_like(self._x, UNTOUCHED)}.get(out)
        self._operation = start(self._x) if out is None else start(self._x, out=self._out)

    def finish(self, outcomes):
        """Add its outcome to these, and return its result, or None if it has raised."""
        try:
            result = self._operation.wait()
        except (ac.MembershipChanged, ac.NoQuorum, ac.Evicted) as error:
            self._require_input()
            if self._out is not None and self._out is not self._x:
                self._require(np.all(self._out == UNTOUCHED), "wrote to `out`, and raised")
            if not isinstance(error, ac.MembershipChanged):
                raise
            outcomes.append(None)
            return None
        ranks = self._operation.contributors
        self._require(self._rank in ranks and set(ranks) <= set(self._members), f"is from {ranks}")
        expected = self._expect(ranks)
        self._require(np.array_equal(result[: len(expected)], expected), f"is wrong, from {ranks}")
        if self._out is not self._x:
            self._require_input()
        outcomes.append([ranks, digest(result)])
        return result

    def _require_input(self):
        self._require(np.array_equal(self._x, self._given(self._rank)), "changed its input")

    def _require(self, condition, otherwise):
        if not condition:
            note("wrong", what=f"{self._name} {otherwise}")


def take_step(comm, group, step, outcomes):
    """Returns the sum of the last operation, which ends with the votes to stop, if it commits."""

    def summing(name, among, salt, size, out=None):
        given = partial(data, step, salt, size)
        return Call(name, among, given, among.all_reduce, lambda r: sum(map(given, r)), out)

    size, root = HUGE if step % 8 == 0 else LARGE, comm.members[step % comm.size]
    rows, parcel = partial(data, step, 4, SMALL), partial(data, step, 5, LARGE)
    calls = [
        summing("a small sum", comm, 0, SMALL),
        summing("a small sum in place", comm, 1, SMALL, "in place"),
        summing("a large sum", comm, 2, size, "in place" if step % 3 else "apart"),
        Call("a gather", comm, rows, comm.all_gather, lambda r: np.stack([*map(rows, r)])),
        Call(
            "a broadcast", comm, parcel, lambda x: comm.broadcast(x, root), lambda _: parcel(root)
        ),
    ]
    in_group = summing("a group's sum", group, 6, LARGE, "apart")
    for call in calls:
        call.finish(outcomes["job"])
    in_group.finish(outcomes.setdefault(str(group.members), []))

    stops, last = Path("stop").exists(), partial(data, step, 7, LARGE)
    voting = lambda rank: np.append(last(rank), np.float32(stops))  # noqa: E731
    closing = Call("the last sum", comm, voting, comm.all_reduce, lambda r: sum(map(last, r)))
    return closing.finish(outcomes["job"])


def work(comm):
    # A second job would start from other weights.
    weights = np.random.default_rng().integers(PERIOD, size=LARGE)
    state, group, grouped = {"step": 0, "weights": weights, "done": False}, None, ()
    while not (state := comm.sync(state).wait())["done"]:
        step, weights, outcomes = state["step"], state["weights"], {"job": []}
        alike = tuple(rank for rank in comm.members if rank % 2 == comm.rank % 2)
        if alike != grouped:
            if group is not None:
                group.close()
            group, grouped = comm.group(alike), alike
        try:
            total = take_step(comm, group, step, outcomes)
        finally:
            note("step", step=step, state=digest(weights), members=comm.members, outcomes=outcomes)
        state = {"step": step + 1, "weights": weights, "done": False}
        if total is not None:
            state["weights"] = (3 * weights + total[:-1].astype(np.int64)) % 1_000_003
            state["done"] = bool(total[-1])
            if not Path("hurry").exists():
                time.sleep(REST_S)


def kill_actors_when_told(tree):
    while True:
        name = ACTORS[ACTOR_SIGNALS.index(signal.sigwait(ACTOR_SIGNALS))]
        tree[name].kill()
        note("actor", name=name)


def main(on_failure, failure_timeout, host):
    signal.pthread_sigmask(signal.SIG_BLOCK, ACTOR_SIGNALS)
    faulthandler.register(signal.SIGUSR1)
    note("start", pid=os.getpid(), host=int(host))
    comm = None
    try:
        with ac.connect(on_failure=on_failure, failure_timeout=float(failure_timeout)) as comm:
            threading.Thread(target=kill_actors_when_told, args=[comm.tree], daemon=True).start()
            work(comm)
    except BaseException as error:
        is_refused = comm is None and isinstance(error, ac.Disconnected)
        note("end", how="refused" if is_refused else type(error).__name__)
        if is_refused or isinstance(error, ac.NoQuorum | ac.Evicted):
            sys.exit(str(error))
        raise
    note("end", how="done")


if __name__ == "__main__":
    main(*sys.argv[1:])
