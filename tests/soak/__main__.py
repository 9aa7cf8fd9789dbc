"""The long soak: `python -m tests.soak`, as root. It keeps the folder of a job that fails."""

import argparse
import math
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak.fleet import Plan
from tests.soak.nemesis import draw, soak, why_unavailable

JOBS = [
    Plan((2, 1, 1), "raise"),
    Plan((1, 1, 1, 1, 1), "shrink"),
    Plan((1, 2, 1), "shrink", has_etcd=True),
    Plan((1, 1, 1, 2), "raise", has_etcd=True, floor=4),
]


def run_job(plan, count, seed):
    folder = Path(tempfile.mkdtemp(prefix="actorcomm-soak-"))
    print(f"{plan}: seed {seed}, in {folder}\n", end="", flush=True)
    verdict = soak(folder, plan, draw(plan, count, seed), seed)
    if not verdict.complaints:
        shutil.rmtree(folder)
    lines = [f"{plan}: {verdict.counts.total()} faults, {verdict.steps} steps", *verdict.trends]
    lines += [f"FAILED: {complaint}" for complaint in verdict.complaints]
    print(*lines, sep="\n  ", flush=True)
    return verdict


def print_totals(verdicts, seconds):
    counts = sum((verdict.counts for verdict in verdicts), Counter())
    print(f"\n{'fault':20}{'count':>6}{'longest stall':>16}")
    for kind, count in sorted(counts.items()):
        stall = max(verdict.stalls.get(kind, 0) for verdict in verdicts)
        print(f"{kind:20}{count:6}" + f"{stall:14.1f} s" * (stall > 0))
    second = sum(verdict.second_faults for verdict in verdicts)
    complaints = sum(len(verdict.complaints) for verdict in verdicts)
    print(f"{counts.total()} faults in {seconds / 60:.0f} min, {second} of them during a recovery")
    print(f"{sum(verdict.steps for verdict in verdicts)} steps, {complaints} complaints")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="at least, in all jobs together")
    parser.add_argument("--seed", type=int, default=0)
    numbers = range(len(JOBS))
    parser.add_argument("--jobs", type=int, nargs="+", choices=numbers, default=numbers)
    options = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(reason)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The jobs' processes end with this one.
    count, began = math.ceil(options.faults / len(options.jobs)), time.monotonic()
    with ThreadPoolExecutor(len(options.jobs)) as pool:  # The jobs mostly wait.
        runs = [
            pool.submit(
                run_job,
                JOBS[number]._replace(lingering=0.2),
                count,
                options.seed * len(JOBS) + number,
            )
            for number in options.jobs
        ]
    verdicts = [run.result() for run in runs]
    print_totals(verdicts, time.monotonic() - began)
    sys.exit(any(verdict.complaints for verdict in verdicts))


if __name__ == "__main__":
    main()
