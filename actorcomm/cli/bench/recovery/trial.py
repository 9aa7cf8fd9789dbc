"""One job, one fault, and the longest gap between two commits on a survivor."""

import contextlib
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.recovery.lineup import OURS, Stage, commands_of
from actorcomm.cli.bench.recovery.work import COMMIT, COMMITS, Brief
from actorcomm.errors import ActorcommError

PATIENCE_S = 120.0  # besides the timeout
POLL_S = 0.1
SETTLED_STEPS, SETTLED_S = 10, 0.4  # both, before the fault, and after the last change


class Fault(NamedTuple):
    hits_host: bool
    is_silent: bool  # so it takes a timeout to notice
    host: int


FAULTS = {
    "killed-rank": Fault(False, False, -1),
    "frozen-rank": Fault(False, True, -1),
    "killed-node": Fault(True, False, 0),
    "vanished-first-host": Fault(True, True, 0),
    "vanished-host": Fault(True, True, -1),
}


class Stall(NamedTuple):
    longest_s: float  # between two commits
    first_s: float | None  # from the fault to the first commit without the lost, if there is one


def stall_of(library: str, fault: Fault, stage: Stage, brief: Brief) -> Stall | None:
    """The worst survivor's. None if a peer does not go on."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="actorcomm-")))
        brief = brief._replace(folder=str(folder))
        job = _Job(library, folder, stack.enter_context(commands_of(library, stage, brief)), stack)
        everyone, patience = range(brief.seats), PATIENCE_S + brief.timeout
        if not job.until(lambda: job.has_settled(everyone, brief.seats, 0), patience):
            raise job.failure("did not start")
        time.sleep(random.uniform(0, brief.timeout / 10))  # anywhere between two heartbeats
        struck_at = time.monotonic()
        lost = _strike(job, fault, stage, stack)
        survivors = [seat for seat in everyone if seat not in lost]
        # Our replacement's coming in is a stall too.
        size = brief.seats if library == OURS and not fault.hits_host else len(survivors)
        if job.until(lambda: job.has_settled(survivors, size, struck_at), patience):
            records = [job.of(seat) for seat in survivors]
            longest = max(_longest_gap(each["at"], struck_at) for each in records)
            without = [each["at"][each["contributors"] < brief.seats] for each in records]
            firsts = [times[times > struck_at].min(initial=np.inf) for times in without]
            return Stall(longest, float(max(firsts)) - struck_at if max(firsts) < np.inf else None)
        if library == OURS:
            raise job.failure("did not go on")
        return None


def _longest_gap(times: Array, since: float) -> float:
    return float(np.diff(times)[times[1:] > since].max())


def _strike(job: "_Job", fault: Fault, stage: Stage, stack: contextlib.ExitStack) -> list[int]:
    """Returns the seats that are lost."""
    host = fault.host % len(stage.placement.sites)
    commits = job.commits[job.commits["host"] == host]
    pids = dict(zip(commits["seat"].tolist(), commits["pid"].tolist(), strict=True))
    seats = list(pids) if fault.hits_host else [max(pids)]
    node, ranks = job.launchers[host].pid, [pids[seat] for seat in seats]
    if fault.hits_host and not fault.is_silent:
        os.kill(node, signal.SIGKILL)
    elif fault.hits_host and stage.unplug is not None:
        stack.enter_context(stage.unplug(host))
    else:
        for pid in [node] * fault.hits_host + ranks:
            os.kill(pid, signal.SIGSTOP if fault.is_silent else signal.SIGKILL)
    return seats


class _Job:
    def __init__(
        self,
        library: str,
        folder: Path,
        commands: Sequence[Sequence[str]],
        stack: contextlib.ExitStack,
    ) -> None:
        self._library, self._folder = library, folder
        self.commits: Array = np.zeros(0, COMMIT)
        self.launchers: list[subprocess.Popen[bytes]] = []
        (folder / COMMITS).touch()
        stack.callback(self._kill)
        with open(folder / "log", "ab") as log:
            for command in commands:
                # Linux shares cores out by session, and each rank has one.
                launcher = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                self.launchers.append(launcher)

    def of(self, seat: int) -> Array:
        commits: Array = self.commits[self.commits["seat"] == seat]
        return commits

    def has_settled(self, seats: Sequence[int], size: int, since: float) -> bool:
        for commits in map(self.of, seats):
            changed_at = commits["at"][commits["contributors"] < size].max(initial=since)
            times = commits["at"][commits["at"] > changed_at]
            if times.size < SETTLED_STEPS or times[-1] - times[0] < SETTLED_S:
                return False
        return True

    def until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            ended = sum(launcher.poll() is not None for launcher in self.launchers)
            if time.monotonic() > deadline or ended >= min(2, len(self.launchers)):
                return False
            time.sleep(POLL_S)
            self.commits = np.fromfile(self._folder / COMMITS, COMMIT)
            if not self.commits["is_right"].all():
                raise self.failure("got a wrong sum")
        return True

    def failure(self, what: str) -> ActorcommError:
        said = (self._folder / "log").read_text(errors="replace")[-3000:]
        return ActorcommError(f"the job of {self._library} {what}:\n{said}")

    def _kill(self) -> None:
        for launcher in self.launchers:  # Their ranks die with them.
            launcher.kill()
        for launcher in self.launchers:
            launcher.wait()
