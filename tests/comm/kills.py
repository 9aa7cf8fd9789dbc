"""SIGKILL at random moments inside every collective.

Each round times a burst of calls, then runs it again with a kernel timer set to kill a rank
within that time. Survivors check their own buffers, and the test compares what they saw.
"""

import contextlib
import ctypes
import json
import math
import random
import signal
import time
from collections import Counter, defaultdict

from tests.comm.bursts import BURSTS
from tests.jobs import sync_until_size

RANKS = 4
SIZES = [8, 8, 1 << 10, 1 << 10, 64 << 10, 64 << 10, 1 << 20, 1 << 20, 4 << 20, 25 << 20]
MODES = ["raise", "shrink"]
ALL_KINDS = math.ceil(len(BURSTS) / len(MODES))


class KillTimer:
    def __init__(self):
        self._libc, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)  # struct sigevent, with SIGEV_SIGNAL
        assert self._libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0

    def set(self, seconds):
        """Zero disarms it."""
        when = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9), 10**9))
        assert self._libc.timer_settime(self._timer, 0, when, None) == 0


def play_round(comm, timer, kind, nbytes, rng):
    """Returns what this rank saw, if it took part and lives."""
    group = rng.choice([None, None, rng.sample(range(RANKS), rng.choice([3, 4]))])
    ranks = group or range(RANKS)
    # Now and then a second rank dies at about the same time, perhaps during the recovery.
    victims = {rank: rng.random() for rank in rng.sample(ranks, rng.choice([1, 1, 2]))}

    def scope():
        """A group is new in each pass, so some kills come while its links are opened."""
        return comm.group(group) if group else contextlib.nullcontext(comm)

    burst, seconds = None, 0
    if comm.rank in ranks:
        with scope() as among:
            burst = kind(among, nbytes, rng)
    for share in (0, 0, victims.get(comm.rank, 0)):
        if burst:
            burst.prepare()
        comm.barrier().wait()
        if burst:
            began = time.perf_counter()
            timer.set(share * seconds)
            with scope() as among:
                burst.run(among)
            timer.set(0)
            seconds = time.perf_counter() - began
    return burst, bool(group)


def kill_rounds(comm, rounds, seed):
    """Each of the `rounds` is played until somebody dies in it."""
    timer, state = KillTimer(), {"tries": 0, "done": 0}
    while (state := sync_until_size(comm, state, RANKS))["done"] < len(rounds):
        number, nbytes = rounds[state["done"]]
        rng = random.Random(f"{seed} {state['tries']}")
        burst, is_group = play_round(comm, timer, BURSTS[number], nbytes, rng)
        saw = burst and burst.check()
        comm.sync().wait()
        lost = sorted(set(range(RANKS)) - set(comm.members))
        if burst:
            record = {
                "try": state["tries"],
                "kind": type(burst).__name__,
                "nbytes": burst.base[0].nbytes,
                "algorithm": burst.algorithm,
                "in a group": is_group,
                "lost": lost,
                "outlives": burst.outlives(lost),
                "cut short": burst.is_collective and saw[-1] != burst.members,
                "saw": saw if burst.is_collective else None,
            }
            with open(f"{comm.rank}.log", "a") as log:
                print(json.dumps(record), file=log)
        state = {"tries": state["tries"] + 1, "done": state["done"] + bool(lost)}


def choose_rounds(config, setting, on_failure, fewest, sizes=SIZES):
    """The two modes share out the kinds, so `ALL_KINDS` rounds in each try all of them."""
    count = max(fewest, math.ceil(config.getoption("kills") / 6))
    rng = random.Random(f"{config.getoption('kill_seed')} {setting}")
    kinds = rng.sample(range(len(BURSTS)), len(BURSTS))
    halves = kinds[::2], kinds[1::2]
    own, other = halves if on_failure == MODES[0] else reversed(halves)
    rng = random.Random(f"{rng.random()} {on_failure}")
    return [((own + other)[n % len(kinds)], rng.choice(sizes)) for n in range(count)]


def play(jobs, config, function, setting, rounds, on_failure, ranks=RANKS, **options):
    """`function` is `kill_rounds`, or calls it."""
    seed = f"{config.getoption('kill_seed')} {setting} {on_failure}"
    options |= {"restarts": len(rounds), "on_failure": on_failure}
    job = jobs.start(function, ranks, rounds, seed, **options)
    assert len(job.results(timeout=60 + 10 * len(rounds))) == RANKS
    assert "terminate called" not in job.output

    tries = defaultdict(list)
    for log in job.folder.glob("*.log"):
        for record in map(json.loads, log.read_text().splitlines()):
            tries[record["try"]].append(record)
    for records in tries.values():
        assert all(record == records[0] for record in records), records

    deadly = [record for record, *_ in tries.values() if record["lost"]]
    cut_short = [record for record in deadly if record["cut short"]]
    assert len(deadly) == len(rounds)
    assert len(cut_short) >= len(rounds) // 3
    if on_failure == "shrink":
        assert all(all(record["saw"]) for record in deadly if record["outlives"])
    print(f"\n{setting}, {on_failure}: {sum(len(r['lost']) for r in deadly)} kills", end="")
    print(f" in {len(deadly)} rounds, of which {len(cut_short)} cut a collective short")
    for key in ("kind", "nbytes", "algorithm", "in a group"):
        print(f"  {key}: {dict(sorted(Counter(record[key] for record in cut_short).items()))}")
