"""The commands that run or operate a node. They start sooner without the others, and numpy."""

import typer

from actorcomm.cli import check, node, operate, run, status


def make_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        # Narrower lines would cut the commands' summaries short.
        context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 100},
    )
    app.command(
        "run",
        help=run.parser.description,
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )(_run)
    operating = status.status, operate.restart, operate.drain, operate.stacks
    for command in (node.node, check.check, *operating):
        app.command()(command)
    return app


def _run(context: typer.Context) -> None:
    """It has a parser of its own, and is here to appear in the list."""
    raise typer.Exit(run.run(context.args))
