"""Lets a package offer names whose modules load on first use, so that a job starts sooner."""

import gc
import importlib
import sys
from collections.abc import Callable, Mapping


def offer(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` has each name's module, within actorcomm.

    A subpackage is its own home.
    """

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = _import(f"actorcomm.{homes[name]}")
        found = home if homes[name] == name else getattr(home, name)
        setattr(sys.modules[package], name, found)
        return found

    return load, lambda: sorted(homes)


def _import(name: str) -> object:
    if name in sys.modules:
        return importlib.import_module(name)  # It waits, if another thread is still loading it.
    if was_collecting := gc.isenabled():  # Or it might undo another thread's `enable` for good.
        gc.disable()  # Imports make no garbage, and looking for it takes a fifth of their time.
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # This makes all objects old, without a look at each.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()
