"""SIGKILL at random moments inside all-reduces. `make soak` runs 200 of them.

Each round times a burst of all-reduces, then runs it again with a kernel timer set to kill a rank
within that time. Survivors check their own buffers, and the test compares what they saw.
"""

import ctypes
import json
import random
import signal
import time
from collections import Counter, defaultdict

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import sync_until_size

RANKS = 4
SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 4 << 20, 25 << 20]
MODES = ["in place", "out", "new", "shared"]
UNTOUCHED = -1


class KillTimer:
    def __init__(self):
        self._libc, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)  # struct sigevent, with SIGEV_SIGNAL
        assert self._libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0

    def set(self, seconds):
        """Zero disarms it."""
        when = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9), 10**9))
        assert self._libc.timer_settime(self._timer, 0, when, None) == 0


class Burst:
    """Inputs differ by operation, position and rank, and a sum shows exactly who is in it."""

    def __init__(self, comm, nbytes, mode):
        count, length = max(2, min(100, (16 << 20) // nbytes)), nbytes // 4
        self.comm, self.mode = comm, mode
        self.base = np.resize(np.arange(1, 1022, dtype=np.float32), (count, length))
        empty = comm.shared_empty if mode == "shared" else np.empty
        self.inputs = empty((count, length), np.float32)
        self.outs = np.empty_like(self.base) if mode == "out" else self.inputs

    def prepare(self):
        self.outs[:] = UNTOUCHED
        np.multiply(self.base, 2**self.comm.rank, out=self.inputs)

    def run(self):
        self.operations = []
        for x, out in zip(self.inputs, self.outs, strict=True):
            self.operations.append(self.comm.all_reduce(x, out=None if self.mode == "new" else out))
            try:
                self.operations[-1].wait()
            except ac.MembershipChanged:
                continue

    def check(self):
        for base, x, out, operation in zip(
            self.base, self.inputs, self.outs, self.operations, strict=True
        ):
            if operation.contributors:
                weight = sum(2**rank for rank in operation.contributors)
                assert np.array_equal(operation.wait(), base * weight)
            elif self.mode == "out":
                assert (out == UNTOUCHED).all()
            if not operation.contributors or self.mode in ("out", "new"):
                assert np.array_equal(x, base * 2**self.comm.rank)
        return [operation.contributors for operation in self.operations]


def kill_rounds(comm, kills, seed):
    timer, state = KillTimer(), {"round": 0, "kills": 0}
    while (state := sync_until_size(comm, state, RANKS))["kills"] < kills:
        rng = random.Random(f"{seed} {state['round']}")
        nbytes, mode = SIZES[state["kills"] % len(SIZES)], rng.choice(MODES)
        # Now and then a second rank dies at about the same time, perhaps during the recovery.
        victims = {rank: rng.random() for rank in rng.sample(range(RANKS), rng.choice([1, 1, 2]))}
        burst, seconds = Burst(comm, nbytes, mode), 0
        for share in (0, 0, victims.get(comm.rank, 0)):
            burst.prepare()
            comm.barrier().wait()
            began = time.perf_counter()
            timer.set(share * seconds)
            burst.run()
            timer.set(0)
            seconds = time.perf_counter() - began
        record = {"round": state["round"], "nbytes": nbytes, "mode": mode, "saw": burst.check()}
        with open(f"{comm.rank}.log", "a") as log:
            print(json.dumps(record), file=log)
        comm.sync().wait()
        state = {"round": state["round"] + 1, "kills": state["kills"] + (comm.size < RANKS)}


@pytest.mark.parametrize("on_failure", ["raise", "shrink"])
def test_survivors_agree_and_results_are_exact(jobs, request, on_failure):
    kills, seed = request.config.getoption("kills") // 2, request.config.getoption("kill_seed")
    seed = f"{seed} {on_failure}"
    job = jobs.start(kill_rounds, RANKS, kills, seed, restarts=kills, on_failure=on_failure)
    assert len(job.results(timeout=100 + 10 * kills)) == RANKS

    rounds = defaultdict(list)
    for log in job.folder.glob("*.log"):
        for record in map(json.loads, log.read_text().splitlines()):
            rounds[record["round"]].append(record)
    for number, records in rounds.items():
        assert all(record == records[0] for record in records), f"round {number}"

    deadly = [records[0] for records in rounds.values() if len(records) < RANKS]
    cut_short = [record for record in deadly if len(record["saw"][-1]) < RANKS]
    assert len(deadly) == kills
    assert len(cut_short) >= kills // 3
    if on_failure == "shrink":
        assert all(all(record["saw"]) for record in deadly)
    print(
        f"\n{on_failure}: {job.output.count('killed by SIGKILL')} kills in {len(deadly)} rounds; "
        f"{len(cut_short)} cut an all-reduce short: {dict(Counter(r['mode'] for r in cut_short))}, "
        f"by bytes {dict(sorted(Counter(r['nbytes'] for r in cut_short).items()))}"
    )
