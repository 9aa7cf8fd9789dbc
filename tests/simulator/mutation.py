"""Takes a rule out of the real code, for as long as a test lasts."""

import inspect
import pkgutil
from pathlib import Path


def apply(monkeypatch, edits):
    """Each is a function, as in "protocol.job:Job.exited", some of its text, and a replacement.

    It swaps the function's code, so it reaches those that have imported it by name too.
    """
    sources = {}
    for name, old, new in edits:
        function = pkgutil.resolve_name(f"actorcomm.{name}")
        function = inspect.unwrap(function.fget if isinstance(function, property) else function)
        original, source = sources.get(function) or [inspect.getsource(function)] * 2
        if source.count(old) != 1:
            raise LookupError(f"{name} no longer has {old!r} once; update this mutation")
        sources[function] = original, source.replace(old, new)
    for function, (original, source) in sources.items():
        path = inspect.getfile(function)
        module = compile(Path(path).read_text().replace(original, source), path, "exec")
        [code] = _find(module, function.__qualname__)
        monkeypatch.setattr(function, "__code__", code)


def _find(code, name):
    for inner in filter(inspect.iscode, code.co_consts):
        yield from [inner] if inner.co_qualname == name else _find(inner, name)
