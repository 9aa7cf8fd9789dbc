"""The `actorcomm` command."""

import sys
from typing import Annotated

import typer

from actorcomm.cli import run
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


def _add_other_commands() -> None:
    from actorcomm.cli import bench, check, doctor, node, operate, status

    app.command()(node.node)
    app.command()(check.check)
    for command in (status.status, operate.restart, operate.drain, operate.stacks, doctor.doctor):
        app.command()(command)
    app.add_typer(bench.app, name="bench")


if sys.argv[1:2] != ["run"]:  # Their imports would delay every job.
    _add_other_commands()


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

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
