"""Refuses a system on which a job would fail obscurely, or go wrong without a sign."""

import sys

from actorcomm.errors import Unavailable


def require_support() -> None:
    if not sys.platform.startswith("linux"):
        raise Unavailable(
            f"jobs run only on Linux, and this is {sys.platform}. Use a Linux container or virtual "
            "machine."
        )
    # A rank's threads share counters and flags without locks.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise Unavailable("jobs need the GIL, and this Python runs without it. Set PYTHON_GIL=1.")
