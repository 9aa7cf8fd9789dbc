"""Trains the digits network on 4 ranks, kills rank 0 on the way, and measures what that cost."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

RANKS = 4
KILL_AFTER_STEP = 100
RANK_SCRIPT = str(Path(__file__).with_name("demo_rank.py"))


def read_records(folder):
    """All that the ranks have written so far, but for a line that is not whole."""
    lines = (line for path in folder.iterdir() for line in path.read_text().split("\n")[:-1])
    return [json.loads(line) for line in lines]


def having(field, records):
    return [record for record in records if field in record]


def train_alone(folder):
    subprocess.run([sys.executable, RANK_SCRIPT, folder, "1"], check=True)
    return read_records(folder)


def train_with_a_kill(folder):
    """Returns the records, and the time of the kill."""
    command = [sys.executable, "-m", "actorcomm", "run", "-n", str(RANKS), RANK_SCRIPT]
    killed_at = None
    with subprocess.Popen([*command, folder, str(RANKS)]) as node:
        while killed_at is None and node.poll() is None:
            time.sleep(0.02)
            steps = [r for r in having("by", read_records(folder)) if r["rank"] == 0]
            if steps and steps[-1]["step"] >= KILL_AFTER_STEP:
                killed_at = time.monotonic()
                os.kill(steps[-1]["pid"], signal.SIGKILL)
    if node.returncode != 0 or killed_at is None:
        sys.exit("the job did not go as planned")
    return read_records(folder), killed_at


def count_samples(records, n_samples):
    """How many samples an epoch missed, and how many it counted more than once."""
    commits = {record["step"]: record for record in having("by", records)}
    uses = Counter()
    for record in having("samples", records):
        commit = commits[record["step"]]
        if record["rank"] in commit["by"]:
            uses.update((commit["epoch"], sample) for sample in record["samples"])
    epochs = 1 + max(commit["epoch"] for commit in commits.values())
    return epochs * n_samples - len(uses), sum(uses.values()) - len(uses)


def main():
    with tempfile.TemporaryDirectory() as alone, tempfile.TemporaryDirectory() as together:
        print("Training in one undisturbed process, for reference.", flush=True)
        [reference] = having("weights", train_alone(Path(alone)))
        print(f"Training on {RANKS} ranks. Rank 0 will get a SIGKILL.", flush=True)
        records, killed_at = train_with_a_kill(Path(together))

    without_rank_0 = [record for record in having("by", records) if 0 not in record["by"]]
    step = min(record["step"] for record in without_rank_0)
    stall = max(record["at"] for record in without_rank_0 if record["step"] == step) - killed_at
    joins = [record["joined_at"] for record in having("joined_at", records)]
    lost, repeated = count_samples(records, reference["n_samples"])
    results = having("weights", records)
    difference = max(np.abs(np.subtract(r["weights"], reference["weights"])).max() for r in results)
    accuracy = min(result["accuracy"] for result in results)

    print()
    print(
        f"test accuracy                   {accuracy:.1%} (one process: {reference['accuracy']:.1%})"
    )
    print(f"stall after the SIGKILL         {stall * 1000:.1f} ms, until step {step} had committed")
    print(f"replacement joined at step      {joins[0] if joins else 'never'}")
    print(f"samples lost, repeated          {lost}, {repeated}")
    print(f"largest difference in a weight  {difference:.1e}, from the one-process run")
    if accuracy < 0.95 or lost or repeated or difference > 1e-9 or len(results) < RANKS:
        sys.exit("the demo failed")


if __name__ == "__main__":
    main()
