"""`actorcomm node`."""

from typing import Annotated

import typer

from actorcomm.node.standalone import run_file


def node(
    file: Annotated[str, typer.Argument(metavar="TREE.TOML", help="The supervision tree.")],
) -> None:
    """Run a supervision tree of actors and ranks, as a standalone node."""
    raise typer.Exit(run_file(file))
