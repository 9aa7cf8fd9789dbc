"""Jobs that are started from Python: a function on supervised ranks, and its results."""
