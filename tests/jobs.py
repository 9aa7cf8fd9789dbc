"""Runs a test's function on real ranks, through `actorcomm run`.

The function gets a communicator if its first parameter is `comm`. Ranks run in the test's
temporary folder, and what they return comes back through files there.
"""

import ctypes
import gc
import importlib.util
import inspect
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).parent.parent
SEARCH_PATH = os.pathsep.join([str(ROOT / "tests/site"), str(ROOT)])
ACTORCOMM = [sys.executable, "-m", "actorcomm"]
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
# MPICH would otherwise listen on this machine's own network.
MPI_ON_LOOPBACK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
PATIENCE_S = 90
PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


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


def _prepare_node():
    # A shell that runs the tests in the background has this signal ignored.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Even tests that are killed leave no job running.


class Node(subprocess.Popen):
    """One `actorcomm` or mpiexec. `host` is one of `tests.namespaces`, or None for this one."""

    def __init__(self, log, arguments, environment, host, program=ACTORCOMM):
        self._log = log
        with open(log, "w") as output:
            super().__init__(
                [*(host.prefix if host else ()), *program, *map(str, arguments)],
                cwd=log.parent,
                env=os.environ | {"PYTHONPATH": SEARCH_PATH} | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=_prepare_node,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def port(self):
        """The one that `--listen` has opened."""
        return int(self.await_output(r"listening at \S+:(\d+)\n")[1])

    def await_output(self, pattern):
        until(lambda: self.poll() is not None or re.search(pattern, self.output), pattern)
        match = re.search(pattern, self.output)
        assert match, f"the node ended without saying {pattern!r}:\n{self.output}"
        return match

    def exit_code(self, timeout=PATIENCE_S):
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the node hangs:\n{self.output}") from None


class Job:
    """Nodes that share a folder. `script` is what their ranks run."""

    def __init__(self, folder, script=()):
        self.folder, self.nodes, self.script = folder, [], script
        self.address = None  # where the first node listens, in a job from a list of counts
        self.environment = {}  # of all its nodes

    @property
    def node(self):
        return self.nodes[0]

    @property
    def output(self):
        """Each node's in turn. All of them show the job's notices."""
        return "".join(node.output for node in self.nodes)

    def command(self, *arguments, environment=None, host=None, program=ACTORCOMM):
        log = self.folder / f"output-{len(self.nodes)}"
        environment = self.environment | (environment or {})
        self.nodes.append(Node(log, arguments, environment, host, program))
        return self.nodes[-1]

    def mpiexec(self, ranks, *flags, hosts=None):
        """Start the ranks as MPI's users do. With `hosts`, each runs on its own entry."""
        words = []
        for host in hosts or [None] * ranks:
            words += [":", "-n", 1, *(host.prefix if host else ()), sys.executable, *self.script]
        program = [MPIEXEC, "-iface", "lo", *flags]
        return self.command(*words[1:], environment=MPI_ON_LOOPBACK, program=program)

    def add_node(self, ranks, *flags, **where):
        return self.command("run", "-n", ranks, *flags, *self.script, **where)

    def join(self, ranks, *flags, host=None):
        """Add a node that joins the first one, and return it once it is in."""
        node = self.add_node(ranks, "--join", self.address, *flags, host=host)
        node.await_output(r"node \d+ .* joined")
        return node

    def exit_codes(self, timeout=PATIENCE_S):
        deadline = time.monotonic() + timeout
        try:
            return [node.wait(max(0, deadline - time.monotonic())) for node in self.nodes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.output}") from None

    def exit_code(self, timeout=PATIENCE_S):
        """The one that all nodes must share."""
        codes = self.exit_codes(timeout)
        assert len(set(codes)) == 1, f"the nodes exited with {codes}:\n{self.output}"
        return codes[0]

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
        self._folder, self._jobs, self._reserved = folder, [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self._jobs:
            for node in job.nodes:
                node.kill()
                node.wait()
            _remove_mpich_files(job.folder)
        for reserved in self._reserved:
            reserved.close()

    def command(self, *arguments, environment=None):
        job = self._new_job()
        job.command(*arguments, environment=environment)
        return job

    def prepare(self, function, *arguments, **connect_options):
        """A job without nodes, for a test that gives each its own flags with `add_node`."""
        call = [inspect.getfile(function), function.__name__, arguments, connect_options]
        return self._new_job(["-m", "tests.jobs", json.dumps(call)])

    def start(
        self,
        function,
        ranks,
        *arguments,
        restarts=3,
        flags=(),
        hosts=None,
        environment=None,
        **options,
    ):
        """`ranks` is a count, or a list with one for each node, in the order of their numbers.

        Every node gets the `flags`. They run on loopback, or one on each of the `hosts`.
        With transport="mpi" there is a count, and the flags are for mpiexec.
        """
        job = self.prepare(function, *arguments, **options)
        job.environment = environment or {}
        if options.get("transport") == "mpi":
            job.mpiexec(ranks, *flags, hosts=hosts)
            return job
        flags = ["--restarts", restarts, *flags]
        if isinstance(ranks, int):
            job.add_node(ranks, *flags)
            return job
        [(count, host), *others] = zip(ranks, hosts or [None] * len(ranks), strict=True)
        job.address = f"{host.address if host else '127.0.0.1'}:{self.reserve_port()}"
        job.add_node(count, "--listen", job.address, "--start-ranks", sum(ranks), *flags, host=host)
        for count, host in others:
            job.join(count, *flags, host=host)
        return job

    def run(self, function, ranks, *arguments, **options):
        return self.start(function, ranks, *arguments, **options).results()

    def reserve_port(self):
        """The kernel gives it to nobody else, but a node can still listen there."""
        self._reserved.append(reserved := socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]

    def _new_job(self, script=()):
        folder = self._folder / f"job-{len(self._jobs)}"
        folder.mkdir()
        self._jobs.append(Job(folder, script))
        return self._jobs[-1]


def _note_mpich_files():
    """MPICH leaves these behind when it is killed, and only its ranks know which are theirs."""
    import mpi4py.MPI  # noqa: F401

    names = re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    mark(f"{os.getpid()}.mpich", "\n".join(names))


def _remove_mpich_files(folder):
    for note in folder.glob("*.mpich"):
        for name in note.read_text().split():
            Path(name).unlink(missing_ok=True)


def _run_rank(path, name, arguments, options):
    gc.disable()  # Collecting takes a quarter of the time of the imports.
    sys.modules["pytest"] = importlib.import_module("tests.light_pytest")
    from actorcomm import connect, run

    spec = importlib.util.spec_from_file_location("ranks_test", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    gc.freeze()
    gc.enable()
    function = getattr(module, name)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")  # Tests mean to.

    async def run_async():
        async with connect(**options) as comm:
            return await function(comm, *arguments)

    if inspect.iscoroutinefunction(function):
        return run(run_async())
    if "comm" not in inspect.signature(function).parameters:
        return function(*arguments)
    with connect(**options) as comm:
        return function(comm, *arguments)


if __name__ == "__main__":
    if "PMI_RANK" in os.environ and MPI_ON_LOOPBACK.items() <= os.environ.items():
        _note_mpich_files()
    result = _run_rank(*json.loads(sys.argv[1]))
    gc.freeze()  # Or the exit would walk through all of it, several times.
    names = ("ACTORCOMM_RANK", "RANK", "PMI_RANK", "SLURM_PROCID")
    rank = next(os.environ[name] for name in names if name in os.environ)
    Path(f"{rank}.result").write_bytes(pickle.dumps(result))
