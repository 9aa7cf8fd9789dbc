"""`actorcomm bench recovery`: how long a SIGKILL stalls the other ranks."""

import json
import os
import random
import signal
import statistics
import time
from collections.abc import Iterable
from typing import Annotated

import typer

from actorcomm.cli.bench.crew import Crew, Line
from actorcomm.cli.bench.options import Nodes, Transport
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.sizes import format_size, parse_size
from actorcomm.errors import ActorcommError

_RANK = ["-m", "actorcomm.cli.bench.recovery_rank"]


def recovery(
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=2)] = 4,
    kills: Annotated[int, typer.Option(min=1)] = 20,
    size: Annotated[str, typer.Option(help="Of the array that is reduced.")] = "1MiB",
    transport: Transport = "auto",
    nodes: Nodes = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print each stall, in seconds.")] = False,
) -> None:
    """Time from a rank's SIGKILL until all survivors have committed an all-reduce without it."""
    nbytes = parse_size(size)
    placement = Placement.on_loopback(ranks, nodes, transport)
    with (
        placement.commands([*_RANK, str(nbytes), transport], restarts=kills) as commands,
        Crew("actorcomm", commands, ends_by_itself=False) as crew,
    ):
        stalls = _kill_in_turn(crew, ranks, kills)
    if as_json:
        print(json.dumps(stalls))
        return
    print(f"{kills} kills during all-reduces of {format_size(nbytes)}: {placement}")
    low, median, high = (1000 * pick(stalls) for pick in (min, statistics.median, max))
    print(f"stall: median {median:.1f} ms, shortest {low:.1f} ms, longest {high:.1f} ms")


def _kill_in_turn(crew: Crew, ranks: int, kills: int) -> list[float]:
    lines: dict[int, Line] = {}
    pids: dict[int, int] = {}
    stalls = []
    for number in range(kills):
        while len(lines) < ranks:
            line = crew.accept()
            hello = crew.hear(line)
            lines[hello["rank"]], pids[hello["rank"]] = line, hello["pid"]
        _all_committed(crew, lines.values(), ranks)
        time.sleep(random.uniform(0.05, 0.15))
        victim = number % ranks
        killed_at = time.monotonic()
        os.kill(pids[victim], signal.SIGKILL)
        del lines[victim]
        stalls.append(_all_committed(crew, lines.values(), ranks - 1) - killed_at)
    return stalls


def _all_committed(crew: Crew, lines: Iterable[Line], contributors: int) -> float:
    """When the last of these ranks first committed with that many contributors."""
    reports = [crew.hear(line) for line in lines]
    if not all(r["correct"] and len(r["contributors"]) == contributors for r in reports):
        raise ActorcommError(f"expected a right sum over {contributors} ranks; got {reports}")
    return max(float(report["at"]) for report in reports)
