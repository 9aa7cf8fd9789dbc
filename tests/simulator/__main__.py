"""Runs many schedules on all cores, or replays one."""

import argparse
import multiprocessing
import os
import re
import signal
import sys
import time
from collections import Counter
from functools import partial

from tests.simulator.rules import pin
from tests.simulator.world import play

BATCH = 250
PROGRESS_S = 10
LONGEST_SCHEDULE_S = 60
CHATTER = (
    "hears",
    "Append",
    "Ack",
    "Submit",
    "Offer",
    "Handover",
    "Decided",
    "calls",
    "greets",
    "holds",
    "commits",
)


def play_in_time(seed):
    """Real code that blocks would stop the virtual clock, and this process with it."""

    def give_up(*_):
        raise TimeoutError(f"it is still running after {LONGEST_SCHEDULE_S} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(LONGEST_SCHEDULE_S)
    try:
        return play(seed)
    finally:
        signal.alarm(0)


def play_all(seeds, player=play):
    seen, failures = Counter(), []
    for seed in seeds:
        try:
            seen.update(name for name, count in player(seed).items() if count)
        except Exception as error:
            failures.append(f"seed {seed}: {type(error).__name__}: {error}")
    return len(seeds), seen, failures


def search(seeds, processes):
    began = told = time.monotonic()
    done, failed, seen = 0, 0, Counter()
    batches = (seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH))
    play_batch = partial(play_all, player=play_in_time)
    with multiprocessing.Pool(processes) as pool:
        for count, more, failures in pool.imap_unordered(play_batch, batches):
            done, failed, now = done + count, failed + len(failures), time.monotonic()
            seen += more
            for failure in failures:
                print(failure, flush=True)
            if now - told > PROGRESS_S or done == len(seeds):
                told, rate = now, done / (now - began)
                print(
                    f"{done:,} of {len(seeds):,}, {rate:.0f} a second, {failed} failed", flush=True
                )
    print("Schedules with:", ", ".join(f"{name} {n:,}" for name, n in sorted(seen.items())))
    if failed:
        print('Replay one with: make simulate ARGS="--replay SEED"')
    return bool(failed)


def replay(seed, is_verbose):
    def trace(now, subject, verb, detail):
        if is_verbose or verb not in CHATTER:
            text = "" if detail is None else detail if isinstance(detail, str) else repr(detail)
            text = re.sub(r"Member\(rank=(\d+), incarnation=(\d+)\)", r"\1.\2", text)
            text = re.sub(r"Seat\(node=(\d+), .*?port=(\d+)\)\)", _name_seat, text)
            print(f"{now:10.6f}  {subject!s:9} {verb} {text.removeprefix(verb)}")

    play(seed, trace)
    print("All promises were kept.")


def _name_seat(match):
    return f"{chr(ord('A') + int(match[2]))}={match[1]}"


def main():
    parser = argparse.ArgumentParser("python -m tests.simulator", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print this schedule's trace")
    parser.add_argument("--verbose", action="store_true", help="with every message and exchange")
    parser.add_argument("--pin", nargs="*", metavar="RULE", help="renew the seeds in rules.toml")
    options = parser.parse_args()
    if options.pin is not None:
        return pin(options.pin)
    if options.replay is not None:
        return replay(options.replay, options.verbose)
    return search(range(options.first, options.first + options.schedules), options.processes)


if __name__ == "__main__":
    sys.exit(main())
