"""Python runs this at the start of the tests' processes, to spare them needless collections."""

import atexit
import gc
import sys

gc.set_threshold(100_000)  # At the usual one, collecting takes a quarter of torch's import.
if sys.orig_argv[1:2] == ["-m"]:  # Scripts, such as the examples, exit as a user's would.
    atexit.register(gc.freeze)  # With torch, the last collections take a second.
