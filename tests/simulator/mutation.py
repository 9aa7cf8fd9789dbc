"""Takes a rule out of the real code, for as long as a test lasts."""

import inspect
import pkgutil
from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    function: str  # as in "protocol.job:Job.exited"
    old: str
    new: str


def apply(monkeypatch, edit):
    """It swaps the function's code, so it reaches those that have imported it by name too."""
    function = pkgutil.resolve_name(f"actorcomm.{edit.function}")
    function = inspect.unwrap(function.fget if isinstance(function, property) else function)
    source, path = inspect.getsource(function), inspect.getfile(function)
    if source.count(edit.old) != 1:
        raise LookupError(f"{edit.function} no longer has {edit.old!r} once; update this mutation")
    module = Path(path).read_text().replace(source, source.replace(edit.old, edit.new))
    [code] = _find(compile(module, path, "exec"), function.__qualname__)
    monkeypatch.setattr(function, "__code__", code)


def _find(code, name):
    for inner in filter(inspect.iscode, code.co_consts):
        yield from [inner] if inner.co_qualname == name else _find(inner, name)
