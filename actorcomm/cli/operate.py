"""`actorcomm restart`, `drain` and `stacks`."""

from typing import Annotated, Any

import typer

from actorcomm.actors import run
from actorcomm.cli.reaching import ask, find_one_node
from actorcomm.errors import printable, require_number
from actorcomm.node.admin import DEFAULT_WAIT_S
from actorcomm.node.options import LONGEST_TIMEOUT_S

NodeOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT|NAME", help="Which node.  [default: your only one on this host]"
    ),
]
TimeoutOption = Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait.")]


def restart(
    path: Annotated[
        str, typer.Argument(help="Such as counter, trainers/2 or trainers/2/optimizer.")
    ],
    node: NodeOption = None,
    timeout: TimeoutOption = DEFAULT_WAIT_S,
) -> None:
    """Restart a child of a node's tree, a rank, or an actor inside a rank."""
    print(printable(_request(node, "restart", path, timeout)))


def drain(
    rank: Annotated[str, typer.Argument(help="Its number, or its path.")],
    node: NodeOption = None,
    timeout: TimeoutOption = DEFAULT_WAIT_S,
) -> None:
    """Have a rank leave its job at the next sync, and wait until it has."""
    print(printable(_request(node, "drain", rank, timeout)))


def stacks(
    path: Annotated[str, typer.Argument(help="Only this child, rank or actor of a rank.")] = "",
    node: NodeOption = None,
) -> None:
    """Show where each actor and thread is, in a node and its ranks."""
    print("\n".join(map(printable, _request(node, "stacks", path, 0))))


def _request(node: str | None, verb: str, path: str, timeout: float) -> Any:
    timeout = min(require_number("--timeout", timeout, 0), LONGEST_TIMEOUT_S)

    async def request() -> Any:
        return await ask(await find_one_node(node), verb, path, timeout)

    return run(request())
