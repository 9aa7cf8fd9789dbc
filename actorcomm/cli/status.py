"""`actorcomm status`."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from actorcomm.actors import run
from actorcomm.cli.reaching import ask, find_nodes
from actorcomm.config.wording import printable
from actorcomm.errors import ActorcommError
from actorcomm.node.admin import MAX_RANK_TREES
from actorcomm.protocol.failures import describe_exit
from actorcomm.protocol.joining import Address

WATCH_S = 1.0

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
    watch: Annotated[bool, typer.Option("--watch", help="Again every second.")] = False,
) -> None:
    """Show a running node's tree, its ranks and its peers."""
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
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="", flush=True)
        _show(reports, as_json)
        await asyncio.sleep(WATCH_S)
        try:
            reports = await _collect(node)
        except ActorcommError as error:
            reports = [error]


async def _collect(node: str | None) -> list[Report | ActorcommError]:
    async def report_of(address: Address) -> Report | ActorcommError:
        try:
            return dict(await ask(address, "status"))
        except ActorcommError as error:
            return error

    return await asyncio.gather(*map(report_of, await find_nodes(node)))


def _show(reports: list[Report | ActorcommError], as_json: bool) -> bool:
    """Returns whether all nodes answered."""
    answers = [report for report in reports if isinstance(report, dict)]
    if answers:
        texts = map(json.dumps if as_json else render, answers)
        print(("\n" if as_json else "\n\n").join(texts), flush=True)
    for error in reports:
        if isinstance(error, ActorcommError):
            print(f"actorcomm: {printable(str(error))}", file=sys.stderr)
    return len(answers) == len(reports)


def render(report: Report) -> str:
    rows = [_HEADINGS, *(tuple(map(printable, row)) for row in _rows(report["tree"], ""))]
    full = [row for row in rows if len(row) > 1]
    widths = [max(len(row[column]) for row in full) for column in range(len(_HEADINGS))]
    lines = [f"node {report['name']} at {report['address']}, pid {report['pid']}"]
    if report["blocked"]:
        lines.append(f"{report['blocked']}; see `actorcomm stacks`")
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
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
        tree, state = rank["tree"], describe_exit(rank["code"]) if rank["code"] else rank["state"]
        counts = (str(tree["mailbox"]), str(tree["dead_letters"])) if tree else ("", "")
        what = f"rank, pid {rank['pid']}"
        yield (f"{indent}{rank['rank']}", what, state, str(rank["incarnation"]), *counts)
        if tree:
            yield from _rows_below(tree, indent + "  ")
    if len(entry.get("ranks", ())) > MAX_RANK_TREES:
        yield (f"{indent}... only the first {MAX_RANK_TREES} ranks were asked for their trees",)
