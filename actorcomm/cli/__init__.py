"""The `actorcomm` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from actorcomm.cli import bench, check, doctor, node, operate, run, status
from actorcomm.errors import ActorcommError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# All that follows the script's name is the script's.
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    run.run
)
app.command()(check.check)
app.command()(node.node)
for _command in (status.status, operate.restart, operate.drain, operate.stacks):
    app.command()(_command)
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


def main() -> None:
    try:
        app(prog_name="actorcomm")
    except ActorcommError as error:
        print(f"actorcomm: {error}", file=sys.stderr)
        sys.exit(2)
