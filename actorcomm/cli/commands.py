"""All commands but `run`, which only appears in the list."""

from importlib.metadata import version
from typing import Annotated

import typer

from actorcomm.cli import check, doctor, node, operate, run, status
from actorcomm.cli.bench import app as bench

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # Narrower lines would cut the commands' summaries short.
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 100},
)


@app.command(
    "run",
    help=run.parser.description,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def _run(context: typer.Context) -> None:
    raise typer.Exit(run.run(context.args))


app.command()(node.node)
app.command()(check.check)
for command in (status.status, operate.restart, operate.drain, operate.stacks, doctor.doctor):
    app.command()(command)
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
