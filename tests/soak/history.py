"""One file to which all ranks and the nemesis append what they do, a line of JSON at a time.

| `event` | From | Fields |
|---|---|---|
| `start` | a rank | `who`, `pid`, `host` |
| `step` | a rank | `who`, `step`, `state` (a digest), `members`, `outcomes` |
| `actor` | a rank | `who`, `name` of the actor that it has killed |
| `wrong` | a rank | `who`, `what` |
| `end` | a rank | `who`, `how`: "done", "refused" by `connect()`, or an exception's name |
| `fault` | the nemesis | `kind`, and the `ranks` and `hosts` that the job may lose to it |
| `calm` | the nemesis | the `step` at which the job was whole again |

`outcomes` maps a scope, which is "job" or a group's ranks, to a list with an entry for each
operation: its contributors and its result's digest, or None if it raised.
"""

import json
import os
import time

FILE = "history"


def append(folder, event, **fields):
    # A kill can tear a line, so each begins with a break of its own.
    line = json.dumps({"event": event, "at": time.monotonic(), **fields})
    descriptor = os.open(folder / FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, f"\n{line}\n".encode())
    finally:
        os.close(descriptor)


class Reader:
    def __init__(self, folder):
        self._path, self._offset = folder / FILE, 0
        self._path.touch()

    def news(self):
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        for line in filter(None, whole.splitlines()):
            try:
                yield json.loads(line)
            except ValueError:
                continue
