"""Runs a test's functions in processes that have the double, with no launcher in between."""

import contextlib
import inspect
import os
import pickle
import subprocess
import sys

from tests.doubles.environment import gpus

PATIENCE_S = 60
_CALL = """
import pickle, runpy, sys
path, name, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(runpy.run_path(path)[name](*arguments), sys.stdout.buffer)
"""


@contextlib.contextmanager
def started(function, *arguments, folder, count=2, **variables):
    with subprocess.Popen(
        [sys.executable, "-Werror", "-Wignore:`NBitBase` is deprecated", "-c", _CALL],
        cwd=folder,
        env=os.environ | gpus(count, folder) | {"OPENBLAS_NUM_THREADS": "1"} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            pickle.dump((inspect.getfile(function), function.__name__, arguments), process.stdin)
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def result(process):
    output, _ = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0, "it failed; see its captured stderr"
    return pickle.loads(output)


def run(function, *arguments, **options):
    with started(function, *arguments, **options) as process:
        return result(process)


@contextlib.contextmanager
def raises(kind, text=""):
    """Importing pytest would take longer than all else that such a process does."""
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise
    else:
        raise AssertionError(f"{kind.__name__} was not raised")
