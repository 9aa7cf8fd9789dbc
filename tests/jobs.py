"""Runs a test's function on real ranks, through `actorcomm run`.

The function gets a communicator if its first parameter is `comm`. Ranks run in the test's
temporary folder, and what they return comes back through files there.
"""

import importlib.util
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).parent.parent
ACTORCOMM = [sys.executable, "-m", "actorcomm"]
PATIENCE_S = 90


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def mark(name, text=""):
    """Leave a file for another process to wait for."""
    draft = Path(f"{name}.{os.getpid()}.draft")
    draft.write_text(str(text))
    draft.rename(name)


def await_mark(path):
    until(Path(path).exists, path)
    return Path(path).read_text()


def sync_until_size(comm, state, size, **options):
    """Sync until the replacements are in. All ranks leave the loop together."""
    state = comm.sync(state, **options).wait()
    while comm.size < size:
        time.sleep(0.01)
        state = comm.sync(state, **options).wait()
    return state


class Job:
    def __init__(self, folder, arguments, environment):
        self.folder = folder
        with open(folder / "output", "w") as output:
            self.node = subprocess.Popen(
                [*ACTORCOMM, *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                # A shell that runs the tests in the background has this signal ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def exit_code(self, timeout=PATIENCE_S):
        try:
            return self.node.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.output}") from None

    def results(self, timeout=PATIENCE_S):
        """What each rank's last process returned, from a job that must succeed."""
        assert self.exit_code(timeout) == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.returned()

    def returned(self):
        files = sorted(self.folder.glob("*.result"), key=lambda path: int(path.stem))
        return {int(path.stem): pickle.loads(path.read_bytes()) for path in files}


class Launcher:
    def __init__(self, folder):
        self._folder, self._jobs = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self._jobs:
            job.node.kill()
            job.node.wait()

    def command(self, *arguments, environment=None):
        folder = self._folder / f"job-{len(self._jobs)}"
        folder.mkdir()
        self._jobs.append(Job(folder, arguments, environment or {}))
        return self._jobs[-1]

    def start(self, function, ranks, *arguments, restarts=3, **connect_options):
        call = [inspect.getfile(function), function.__name__, arguments, connect_options]
        return self.command(
            "run", "-n", ranks, "--restarts", restarts, "-m", "tests.jobs", json.dumps(call)
        )

    def run(self, function, ranks, *arguments, **options):
        return self.start(function, ranks, *arguments, **options).results()


def _run_rank(path, name, arguments, options):
    import actorcomm as ac

    spec = importlib.util.spec_from_file_location("ranks_test", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name)
    warnings.simplefilter("error")

    async def run_async():
        async with ac.connect(**options) as comm:
            return await function(comm, *arguments)

    if inspect.iscoroutinefunction(function):
        return ac.run(run_async())
    if "comm" not in inspect.signature(function).parameters:
        return function(*arguments)
    with ac.connect(**options) as comm:
        return function(comm, *arguments)


if __name__ == "__main__":
    result = _run_rank(*json.loads(sys.argv[1]))
    Path(f"{os.environ['ACTORCOMM_RANK']}.result").write_bytes(pickle.dumps(result))
