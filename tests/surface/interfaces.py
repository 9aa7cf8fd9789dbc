"""The reference of what is not Python: strings, commands, keys, variables and metrics."""

import inspect
import tomllib

import typer.main

from actorcomm.arrays.dtypes import OPS
from actorcomm.cli import commands, run
from actorcomm.compression.parse import _kinds
from actorcomm.config.schema import json_schema
from actorcomm.node.metrics.collector import HELP
from actorcomm.schedules.topology import ALL_REDUCE_ALGORITHMS
from actorcomm.training.options import LOSS_SCALES
from actorcomm.transports.assembly import TRANSPORTS
from tests.jobs import ROOT

VARIABLES = {
    "ACTORCOMM_SECRET": "you may set it to the job's secret",
    "ACTORCOMM_LISTEN": "you may set it to where the first node listens, under other launchers",
    "ACTORCOMM_RANK": "a node sets it to the rank's number",
    "ACTORCOMM_INCARNATION": "a node sets it to 0 in a rank's first process, and then higher",
}
TABLES = {
    "Node": "`[node]`",
    "Supervisor": "`[supervisor]`",
    "Rank": "`[rank]`",
    "Actor": "an actor",
    "Nested": "a nested supervisor",
    "Pool": "a pool",
    "Ranks": "ranks",
}


def sections():
    """Each one's title, pages and lines."""
    strings = {
        "op": OPS,
        "algorithm": ("auto", *ALL_REDUCE_ALGORITHMS),
        "transport": TRANSPORTS,
        "codec": sorted(_kinds()),
        "precision": LOSS_SCALES,
    }
    choices = {f"`{name}`": _quoted(words) for name, words in strings.items()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    choices["pip's extras"] = _quoted(sorted(extras.keys() - {"dev"}))
    yield "Choices", "algorithms transports compression", _table("Argument", "Takes", choices)
    yield (
        "Commands",
        "running watching config troubleshooting",
        _table("actorcomm", "Takes", _commands()),
    )
    yield "Tree files", "config", _table("Table", "Keys, with their defaults", _keys())
    variables = {f"`{name}`": meaning for name, meaning in VARIABLES.items()}
    yield (
        "Environment variables",
        "security launchers running",
        _table("Variable", "Meaning", variables),
    )
    yield "Metrics", "metrics", ["Each begins with `actorcomm_`.", "", f"{_quoted(HELP)}."]


def keys_by_table():
    schema = json_schema()
    tables = {title: schema["definitions"][name]["properties"] for name, title in TABLES.items()}
    return {"the top": schema["properties"], **tables}


def _keys():
    return {
        title: _quoted(_with_default(key, about.get("default")) for key, about in keys.items())
        for title, keys in keys_by_table().items()
    }


def _commands():
    by_parameters = {}
    for name, parameters in _walk(typer.main.get_command(commands.app), ""):
        group = name.rpartition(" ")[0] or name  # The collectives' benchmarks share a row.
        by_parameters.setdefault((group, _quoted(parameters)), []).append(name)
    return {
        _quoted(names) if names[0] else "itself": text for (_, text), names in by_parameters.items()
    }


def _walk(command, name):
    if name == "run":
        flags = [(each.option_strings or [each.dest], each.default) for each in run.parser._actions]
    else:  # The function's own defaults, since typer's versions differ in theirs.
        given = inspect.signature(command.callback).parameters if command.callback else {}
        flags = [(each.opts, given[each.name].default) for each in command.params]
    if parameters := [_flag(*each) for each in flags if "--help" not in each[0]]:
        yield name, parameters
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from _walk(below, f"{name} {word}".strip())


def _flag(spellings, default):
    name = "/".join(sorted(spellings, key=len))
    return _with_default(name if name[0] == "-" else name.upper(), default)


def _with_default(name, default):
    is_shown = isinstance(default, str | int | float) and default is not False and default != ""
    return f"{name}={default}" if is_shown else name


def _table(left, right, rows):
    return [f"| {left} | {right} |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows.items())]


def _quoted(words):
    return ", ".join(f"`{word}`" for word in words)
