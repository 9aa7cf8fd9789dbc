"""The whole job, as `actorcomm status` gathers it from the nodes and shows it."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from actorcomm.cli.reaching import ask
from actorcomm.cluster.addresses import parse_address
from actorcomm.errors import ActorcommError, count_of, name_ranks, printable
from actorcomm.telemetry.diagnosis import awaited_by, shares_of
from actorcomm.telemetry.figures import RankStats
from actorcomm.telemetry.stats import Stats
from actorcomm.telemetry.tables import describe_failures, describe_speed
from actorcomm.telemetry.wording import ABSENT, duration, number, share, size, table

PEER_S = 2.0
PEERS_AT_ONCE = 64
MAX_WAIT_CHARACTERS = 60

Report = dict[str, Any]


async def gather_job(own: Report) -> Report:
    """From one node's part. A node that does not answer is listed as such."""
    turns = asyncio.Semaphore(PEERS_AT_ONCE)

    async def part_of(node: int, address: str) -> Report:
        try:
            async with turns, asyncio.timeout(PEER_S):
                part: Report | None = await ask(parse_address("a node", address), "job")
        except (ActorcommError, TimeoutError):
            part = None
        is_there = part is not None and part["id"] == own["id"]
        return {
            "node": node,
            "ranks": [],
            **(part if part and is_there else {}),
            "address": address,
        }

    parts = [own, *await asyncio.gather(*(part_of(*peer) for peer in own["peers"]))]
    parts.sort(key=lambda part: part["node"])
    ranks = [rank | {"node": part["node"]} for part in parts for rank in part["ranks"]]
    ranks.sort(key=lambda rank: rank["rank"])
    figures = {kind: _take_stats(ranks, kind) for kind in ("total", "recent")}
    keys = ("node", "name", "address")
    nodes = [{k: part[k] for k in keys if k in part} | {"answers": "id" in part} for part in parts]
    return {"id": own["id"], "nodes": nodes, "ranks": ranks, **figures}


def _take_stats(ranks: list[Report], kind: str) -> Stats:
    plain = {rank["rank"]: each for rank in ranks if (each := rank.pop(kind)) is not None}
    return Stats(msgspec.convert(plain, dict[int, RankStats], str_keys=True))


def render_job(job: Report, max_ranks: int) -> str:
    total, recent = job["total"], job["recent"]
    running = sum(rank["state"] in ("running", "busy") for rank in job["ranks"])
    head = f"job: {count_of(len(job['nodes']), 'node')}, {count_of(running, 'rank')}"
    if total.ranks:
        head += f", step {max(each.step for each in total.ranks.values()):,}"
    if saved := [each.checkpoint for each in total.ranks.values() if each.checkpoint]:
        last = max(saved, key=lambda each: (each.step, -each.time))
        age = max(0, time.time() - last.time)
        head += f", last checkpoint of step {last.step:,}, {age:,.0f} s ago"
    lines = [head, *([describe_speed(recent.training)] if recent.training else [])]
    lines += [describe_failures(total)] if total.ranks else []
    lines += [
        printable(f"node {node['node']} at {node['address']} does not answer")
        for node in job["nodes"]
        if not node["answers"]
    ]
    diagnosis = recent.diagnose()
    named = {rank for each in diagnosis.bottlenecks for rank in each.ranks}
    rows = table(_rows(job, recent, _choose(job["ranks"], named, max_ranks)))
    if (more := len(job["ranks"]) - max_ranks) > 0:
        rows.append(f"... and {more:,} more, which --json has")
    verdict = str(diagnosis) if recent.ranks else "no rank has reported yet"
    return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(rows), verdict]))


def _choose(ranks: list[Report], named: set[int], most: int) -> list[Report]:
    """If not all fit, those in trouble come first."""
    urgent = sorted(ranks, key=lambda r: r["state"] == "running" and r["rank"] not in named)
    return sorted(urgent[:most], key=lambda rank: rank["rank"])


def _rows(job: Report, recent: Stats, ranks: list[Report]) -> Iterator[Sequence[str]]:
    names = {node["node"]: node.get("name", "") for node in job["nodes"]}
    columns: dict[str, list[str]] = {}
    for rank in ranks:
        heard_s = rank["heartbeat_age_seconds"]
        cells = {
            "RANK": str(rank["rank"]),
            "NODE": names[rank["node"]],
            "STATE": rank["state"],
            "RESTARTS": str(rank["incarnation"]),
            "HEARD": ABSENT if heard_s is None else f"{heard_s:.1f} s",
        }
        if heard_s is not None and rank["rank"] in recent.ranks:
            cells |= _figures(rank["rank"], recent)
        for heading in _HEADINGS:
            columns.setdefault(heading, []).append(cells.get(heading, ABSENT))
    known = {heading: cells for heading, cells in columns.items() if set(cells) != {ABSENT}}
    yield from [[*known], *zip(*known.values(), strict=True)] if known else ()


_HEADINGS = (
    *("RANK", "NODE", "STATE", "RESTARTS", "HEARD", "STEP", "SHARE", "SAMPLES/S", "CALLS/S"),
    *("BLOCKED", "MEMORY", "GPU", "WAITS FOR"),
)


def _figures(rank: int, recent: Stats) -> dict[str, str]:
    own = recent.ranks[rank]
    cells = {
        "STEP": f"{own.step:,}",
        "BLOCKED": share(shares_of(own).get("communication")),
        "MEMORY": size(own.memory.get("gpu", own.memory.get("resident"))),
        "GPU": share(own.gpu.utilisation if own.gpu else None),
    }
    if (training := own.training) is not None and training.seconds > 0:
        cells["SHARE"] = f"{training.last_share:,}"
        cells["SAMPLES/S"] = number(training.own_samples / training.seconds)
    elif seconds := sum(each.seconds for each in own.history):  # Sums may hold a checkpoint's.
        cells["CALLS/S"] = number(sum(each.count for each in own.history) / seconds)
    if (wait := own.wait) is not None:
        peers = awaited_by(rank, recent.ranks)
        who = name_ranks(peers[:3]) + ", ..." * (len(peers) > 3) if peers else "the members"
        since = f", {duration(wait.seconds)}" if wait.seconds >= 1 else ""
        cells["WAITS FOR"] = f"{who}{since}, in {wait.operation}"[:MAX_WAIT_CHARACTERS]
    return cells
