"""`actorcomm run`."""

import difflib
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from actorcomm.errors import InvalidArgument
from actorcomm.node import run_ranks


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="What each rank runs.")
    ],
    ranks: Annotated[int, typer.Option("--ranks", "-n", help="How many ranks to start.")] = 1,
    restarts: Annotated[int, typer.Option(help="How often each rank may be replaced.")] = 3,
) -> None:
    """Run a Python script, or `-m MODULE`, as supervised ranks on this host."""
    if command[0] == "-m":
        _check_module(command[1:])
    else:
        _check_script(command[0])
    raise typer.Exit(run_ranks([sys.executable, *command], ranks, restarts))


def _check_module(words: list[str]) -> None:
    if not words:
        raise InvalidArgument("-m needs the name of a module")
    # Only the top package is looked for, since looking deeper would run its code in the node.
    package = words[0].partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise InvalidArgument(f"there is no module {words[0]!r}, installed or in this folder")


def _check_script(name: str) -> None:
    if name.startswith("-"):
        raise InvalidArgument(f"there is no option {name}; see `actorcomm run --help`")
    script = Path(name)
    if script.is_file() or (script / "__main__.py").is_file():
        return
    if script.name.startswith("python"):
        remedy = "leave out `python`, and name only the script"
    else:
        siblings = [str(path) for path in script.parent.glob("*.py")]
        close = difflib.get_close_matches(name, siblings, n=1)
        remedy = f"did you mean {close[0]}?" if close else "check the path, or use -m for a module"
    raise InvalidArgument(f"there is no script {name!r} in {os.getcwd()}; {remedy}")
