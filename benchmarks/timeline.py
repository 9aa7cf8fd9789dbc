"""Traces a job in which a rank is killed, and draws the steps around that from the trace."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FATAL_STEP, BEFORE_MS, AFTER_MS = 20, 90, 90
COLOURS = {
    "compute": "#4c78a8",
    "update": "#54a24b",
    "wait": "#d0d0d0",
    "wire": "#f2b134",
    "recovery": "#d62728",
}


def train():
    import numpy as np

    import actorcomm as ac

    with ac.connect() as comm:
        params, gradients = {"w": np.zeros(1 << 20, "f4")}, {"w": np.ones(1 << 20, "f4")}
        trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=0.1), global_batch=96)
        for step in trainer.steps(96, epochs=2 * FATAL_STEP):
            for indices in step:
                time.sleep(len(indices) / 1000)
                if (step.index, comm.rank, comm.joined_late) == (FATAL_STEP, 1, False):
                    os.kill(os.getpid(), signal.SIGKILL)
                step.add(gradients, 1.0)


def draw(events, path):
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    [death] = (event["ts"] for event in events if event.get("cat") == "failure")
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    axes = figure.subplots()
    for event in events:
        if event["ph"] != "X" or "restart" in (title := titles[event["pid"]]):
            continue
        row, begin, length = int(title.split()[1]), (event["ts"] - death) / 1e3, event["dur"] / 1e3
        if event["name"] in COLOURS:
            band = (row + 0.22, 0.12) if event["name"] == "recovery" else (row - 0.2, 0.4)
            axes.broken_barh([(begin, length)], band, color=COLOURS[event["name"]], linewidth=0)
        elif event["cat"] == "step" and row == 0 and -BEFORE_MS < begin + length < AFTER_MS:
            axes.axvline(begin + length, color="black", linewidth=0.5)
            axes.text(begin + length, -0.45, f"{event['name']} ends ", ha="right", fontsize=9)
    axes.plot(0, 1, "X", color="black", markersize=9)
    axes.text(3, 1, "SIGKILL", va="center", fontsize=9)
    axes.set(
        xlim=(-BEFORE_MS, AFTER_MS), ylim=(2.5, -0.7), xlabel="ms after the node saw the death"
    )
    axes.set_yticks(range(3), [f"rank {rank}" for rank in range(3)])
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=100)


def main(path="build/recovery.png"):
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "actorcomm", "run", "-n", "3", "--trace", f"{folder}/trace.json", __file__]
        subprocess.run([sys.executable, *command], check=True)
        Path(path).parent.mkdir(exist_ok=True)
        draw(json.loads(Path(folder, "trace.json").read_text()), path)


if __name__ == "__main__":
    train() if "ACTORCOMM_RANK" in os.environ else main(*sys.argv[1:])
