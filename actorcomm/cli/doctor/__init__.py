"""`actorcomm doctor`."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import msgspec
import typer

from actorcomm.cli.doctor import gpu, host, libraries, link
from actorcomm.cli.doctor.findings import Finding
from actorcomm.cluster.addresses import parse_address
from actorcomm.protocol.joining import Address


def doctor(
    node: Annotated[
        str | None,
        typer.Argument(metavar="[HOST:PORT]", help="A node with --listen, to check the links to."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check this machine, and say what to do about each finding."""
    address = None if node is None else parse_address("doctor", node)
    findings = []
    for finding in _examine(address):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps(msgspec.to_builtins(findings), indent=1))
    raise typer.Exit(int(any(finding.level == "problem" for finding in findings)))


def _examine(address: Address | None) -> Iterator[Finding]:
    with ThreadPoolExecutor(1) as pool:  # To load torch takes as long as most of the rest.
        optional = pool.submit(lambda: list(libraries.examine()))
        yield from host.examine()
        yield from gpu.examine()
        yield from optional.result()
    if address is not None:
        yield from link.examine(address)
