"""`actorcomm bench`."""

import typer

from actorcomm.cli.bench import all_reduce, recovery

app = typer.Typer(no_args_is_help=True, help="Measure this machine.")
app.command("all-reduce")(all_reduce.all_reduce)
app.command("recovery")(recovery.recovery)
