"""Skips what needs a package that the dev extra leaves out for this Python, as it has no build.

On any other Python, a missing package is a failure.
"""

import importlib.util
import re
import sys

import pytest

LEFT_OUT = ("accelerate", "ray", "torch", "transformers") if sys.version_info >= (3, 15) else ()
ABSENT = [name for name in LEFT_OUT if importlib.util.find_spec(name) is None]


def _skip_if_needed(report, path):
    """A rank's error is in its job's output, which a failed test shows."""
    for name in ABSENT if report.failed else ():
        said = report.longreprtext + report.capstderr
        if re.search(
            rf"No module named '{name}'|install '\.\[{name}\]'|`pip install {name}`", said
        ):
            report.outcome, report.longrepr = "skipped", (str(path), 0, f"{name} is not installed")
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_needed((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_needed((yield), item.path)
