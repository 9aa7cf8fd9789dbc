"""All commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from actorcomm.cli import doctor, node_commands
from actorcomm.cli.bench import app as bench

app = node_commands.make_app()
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"actorcomm {version('actorcomm')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Collectives and distributed training that keep going when a rank dies."""
