"""Stands for pytest in a rank, which loads a test's module only to call one function.

The real one would take a third of each rank's start, and the tests start thousands.
"""

import contextlib
import importlib
import re
import sys
from types import SimpleNamespace


class _Marks:
    def __getattr__(self, name):
        return lambda *arguments, **options: lambda test: test


mark = _Marks()


def fixture(function=None, **options):
    return function or (lambda function: function)


def param(*values, **options):
    return values


@contextlib.contextmanager
def raises(expected, match=None):
    caught = SimpleNamespace()
    try:
        yield caught
    except expected as error:
        caught.value, caught.type = error, type(error)
    else:
        raise AssertionError(f"it did not raise {expected}")
    assert match is None or re.search(match, str(caught.value)), f"{match!r} not in {caught.value}"


def __getattr__(name):
    """For all else, the real one."""
    if name.startswith("__"):
        raise AttributeError(name)
    if sys.modules["pytest"] is sys.modules[__name__]:
        del sys.modules["pytest"]
    return getattr(importlib.import_module("pytest"), name)
