"""`actorcomm status`."""

import asyncio
import contextlib
import json
import math
import shutil
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from actorcomm.actors import run
from actorcomm.cli.job_view import gather_job, render_job
from actorcomm.cli.reaching import ask, find_nodes
from actorcomm.errors import ActorcommError, printable
from actorcomm.node.admin import MAX_RANK_TREES
from actorcomm.protocol.failures import describe_exit
from actorcomm.protocol.joining import Address
from actorcomm.telemetry.stats import Stats
from actorcomm.telemetry.wording import table

WATCH_S = 1.0
MAX_RANK_ROWS = 256
MIN_RANK_ROWS = 4

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADINGS = ("NAME", "ACTOR", "STATE", "RESTARTS", "MAILBOX", "DEAD LETTERS")

Report = dict[str, Any]
Row = tuple[str, ...]


def status(
    node: Annotated[
        str | None,
        typer.Argument(
            metavar="[HOST:PORT|NAME]", help="Which node.  [default: all of yours on this host]"
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="One line of JSON for each node.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="The job alone, again every second.")
    ] = False,
) -> None:
    """Show a running job with what holds it back, and the node's tree."""
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            run(_watch(node, as_json))
    elif not _show(run(_collect(node)), as_json):
        raise typer.Exit(2)


async def _watch(node: str | None, as_json: bool) -> None:
    """It outlasts a node, which may be started again. Only the first look must find one."""
    reports = await _collect(node)
    while True:
        if not as_json:
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
        _show(reports, as_json, is_live=True)
        await asyncio.sleep(WATCH_S)
        try:
            reports = await _collect(node)
        except ActorcommError as error:
            reports = [error]


async def _collect(node: str | None) -> list[Report | ActorcommError]:
    jobs: dict[str, asyncio.Task[Report]] = {}  # Several nodes of one may run here.

    async def report_of(address: Address) -> Report | ActorcommError:
        try:
            report = dict(await ask(address, "status"))
        except ActorcommError as error:
            return error
        if (part := report["job"]) is not None:
            if part["id"] not in jobs:
                jobs[part["id"]] = asyncio.create_task(gather_job(part))
            report["job"] = await jobs[part["id"]]
        return report

    return await asyncio.gather(*map(report_of, await find_nodes(node)))


def _show(reports: list[Report | ActorcommError], as_json: bool, is_live: bool = False) -> bool:
    """Returns whether all nodes answered."""
    answers = [report for report in reports if isinstance(report, dict)]
    if answers:
        texts = map(_to_json, answers) if as_json else _render_all(answers, is_live)
        print(("\n" if as_json else "\n\n").join(texts), flush=True)
    for error in reports:
        if isinstance(error, ActorcommError):
            print(f"actorcomm: {printable(str(error))}", file=sys.stderr)
    return len(answers) == len(reports)


def _to_json(report: Report) -> str:
    return json.dumps(report, default=Stats.to_dict)


def _render_all(reports: list[Report], is_live: bool) -> Iterator[str]:
    for report in reports:
        if not (is_live and report["job"] and len(report["tree"]["children"]) == 1):
            yield render(report)
    is_fitted = is_live and sys.stdout.isatty()
    for job in {each["job"]["id"]: each["job"] for each in reports if each["job"]}.values():
        yield _fitted(job) if is_fitted else render_job(job, MAX_RANK_ROWS)


def _fitted(job: Report) -> str:
    """With as many ranks as the screen has room for, where long lines wrap."""
    width, height = shutil.get_terminal_size()
    rows = max(MIN_RANK_ROWS, min(height, len(job["ranks"])))
    while True:
        text = render_job(job, rows)
        lengths = [max(1, math.ceil(len(line) / width)) for line in text.splitlines()]
        if (excess := sum(lengths) + 1 - height) <= 0 or rows == MIN_RANK_ROWS:
            return text
        rows = max(MIN_RANK_ROWS, rows - math.ceil(excess / max(lengths)))


def render(report: Report) -> str:
    lines = [f"node {report['name']} at {report['address']}, pid {report['pid']}"]
    if report["blocked"]:
        lines.append(f"{report['blocked']}; see `actorcomm stacks`")
    lines += table([_HEADINGS, *_rows(report["tree"], "")])
    lines.append(f"connected nodes: {', '.join(report['nodes']) or 'none'}")
    return "\n".join(map(printable, lines))


def _rows(entry: Report, indent: str) -> Iterator[Row]:
    counts = (str(entry[key]) for key in ("restarts", "mailbox", "dead_letters"))
    yield (indent + entry["name"], entry["actor"], entry["state"], *counts)
    yield from _rows_below(entry, indent + "  ")


def _rows_below(entry: Report, indent: str) -> Iterator[Row]:
    for child in entry["children"]:
        yield from _rows(child, indent)
    if entry["omitted"]:
        yield (f"{indent}... and {entry['omitted']:,} more",)
    for rank in entry.get("ranks", ()):
        tree, state = (
            rank["tree"],
            describe_exit(rank["exit_code"]) if rank["exit_code"] else rank["state"],
        )
        counts = (str(tree["mailbox"]), str(tree["dead_letters"])) if tree else ("", "")
        what = f"rank, pid {rank['pid']}"
        yield (f"{indent}{rank['rank']}", what, state, str(rank["incarnation"]), *counts)
        if tree:
            yield from _rows_below(tree, indent + "  ")
    if len(entry.get("ranks", ())) > MAX_RANK_TREES:
        yield (f"{indent}... only the first {MAX_RANK_TREES} ranks were asked for their trees",)
