"""`actorcomm bench`."""

import typer

from actorcomm.cli.bench import commands
from actorcomm.cli.bench.actors.command import actors
from actorcomm.cli.bench.codecs.command import codecs
from actorcomm.cli.bench.collectives import COLLECTIVES
from actorcomm.cli.bench.recovery.command import recovery
from actorcomm.cli.bench.scaling.command import scaling
from actorcomm.cli.bench.train.command import train

app = typer.Typer(no_args_is_help=True, help="Measure this machine.")
app.command("collectives")(commands.collectives)
for _name, _collective in COLLECTIVES.items():
    app.command(_name, help=_collective.summary)(commands.command_for(_name))
app.command("recovery")(recovery)
app.command("actors")(actors)
app.command("codecs")(codecs)
app.command("train")(train)
app.command("scaling")(scaling)
