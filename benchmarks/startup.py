"""How long importing and launching take: `python -m benchmarks.startup`."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from actorcomm.cli.bench import options
from actorcomm.errors import ActorcommError

PATIENCE_S = 120
RANK = str(Path(__file__).with_name("startup_rank.py"))
NUMPY = "import numpy"
IMPORTS = (NUMPY, "import actorcomm", "import actorcomm; actorcomm.connect")
# The peers listen on every interface, so beside them every job gets a network of its own.
ENCLOSED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
PEERS_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def output_of(command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | PEERS_VARIABLES, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=PATIENCE_S)
        finally:
            process.terminate()  # A launcher then ends its ranks.
    if process.returncode:
        raise ActorcommError(f"{' '.join(command)} failed:\n{output}")
    return output


def time_import(statement):
    """In a new process, without the interpreter's own start."""
    clock = "time.perf_counter()"
    code = f"import time; began = {clock}; {statement}; print({clock} - began)"
    return float(output_of([sys.executable, "-c", code]))


def time_launch(command, ranks):
    """Until the last rank has its result, and until the launcher has exited."""
    began = time.monotonic()
    output = output_of(command)
    ended = time.monotonic()
    reports = re.findall(r"result at (\S+) is (.*)", output)
    expected = [float(sum(place + rank for rank in range(ranks))) for place in range(3)]
    if [json.loads(total) for _, total in reports] != [expected] * ranks:
        raise ActorcommError(f"{ranks} ranks should each have got {expected}:\n{output}")
    return max(float(at) for at, _ in reports) - began, ended - began


def launchers(ranks, with_peers):
    python, count = sys.executable, str(ranks)
    commands = {"actorcomm run": [python, "-m", "actorcomm", "run", "-n", count, RANK, "ours"]}
    if not with_peers:
        return commands
    mpiexec = shutil.which("mpiexec", path=Path(python).parent) or shutil.which("mpiexec")
    if mpiexec and find_spec("mpi4py"):
        commands["mpiexec"] = [mpiexec, "-n", count, python, RANK, "mpi"]
    if find_spec("torch"):
        torchrun = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        commands["torchrun"] = [*torchrun, f"--nproc-per-node={count}", RANK, "gloo"]
    return {name: [*ENCLOSED, *command] for name, command in commands.items()}


def take_turns(trials, rounds):
    """Each one's results. A first round fills the file cache, and does not count."""
    turns = [[trial() for trial in trials.values()] for _ in range(rounds + 1)]
    return dict(zip(trials, zip(*turns[1:], strict=True), strict=True))


def spread(seconds):
    return {"median_s": statistics.median(seconds), "least_s": min(seconds), "most_s": max(seconds)}


def measure(ranks, rounds, with_peers):
    imports = take_turns({each: partial(time_import, each) for each in IMPORTS}, rounds)
    commands = launchers(ranks, with_peers)
    launches = take_turns({n: partial(time_launch, c, ranks) for n, c in commands.items()}, rounds)
    return {
        "imports": {statement: spread(seconds) for statement, seconds in imports.items()},
        "first_result": {n: spread([first for first, _ in each]) for n, each in launches.items()},
        "exit": {n: spread([last for _, last in each]) for n, each in launches.items()},
    }


def show(figures, ranks):
    def cell(each):
        return f"{each['median_s']:.3f} s ({each['least_s']:.3f} to {each['most_s']:.3f})"

    print("Imports (target: at most twice numpy's time)")
    for statement, each in figures["imports"].items():
        ratio = each["median_s"] / figures["imports"][NUMPY]["median_s"]
        print(f"  {statement:36} {cell(each)}  {ratio:.2f}x")
    print(f"From the launch of {ranks} ranks (target: the first result of 4 within a second)")
    for name, each in figures["first_result"].items():
        print(f"  {name:14} first result {cell(each)}, exit {cell(figures['exit'][name])}")


@app.command()
def main(
    ranks: options.Ranks = 4,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each import and launcher.")] = 11,
    peers: Annotated[bool, typer.Option(help="mpiexec and torchrun too, if installed.")] = True,
    as_json: options.Json = False,
):
    """Time imports beside numpy's, and a job's first all-reduce beside other launchers'."""
    try:
        figures = measure(ranks, rounds, peers)
    except ActorcommError as error:
        sys.exit(str(error))
    if as_json:
        print(json.dumps(figures, indent=1))
    else:
        show(figures, ranks)


if __name__ == "__main__":
    app()
