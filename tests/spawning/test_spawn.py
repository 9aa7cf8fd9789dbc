"""`ac.spawn`. The functions are nested, so they travel by value, as a notebook's do."""

import asyncio
import contextlib
import importlib
import io
import linecache
import os
import re
import signal
import sys
import threading
from dataclasses import dataclass

import msgspec
import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.protocol.messages import Member
from actorcomm.spawning.outcome import conclude
from actorcomm.spawning.papers import RAISED, RETURNED, Crash, Exit, Loss, Verdict
from tests.jobs import ROOT, await_mark, die, mark, sync_until_size, until
from tests.node.test_cleanup import is_gone

CELL = r"""import contextlib, threading, actorcomm as ac
class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} \udcff {b}")

def main(comm):
    if comm.rank == 0:
        comm.barrier().wait()
        # The others end only after this.
        raise Awkward(1, 2)
    comm.barrier().wait()
    with contextlib.suppress(ac.MembershipChanged):
        comm.barrier().wait()
    return threading.Lock() if comm.rank == 1 else "fine"
"""
ENDLESS = """
import os, subprocess, threading, time
import actorcomm as ac
from tests.jobs import await_mark, mark

def main(comm):
    child = subprocess.Popen(["sleep", "200"])
    try:
        mark("running", f"{os.getppid()} {os.getpid()} {child.pid}")
        time.sleep(200)
    finally:
        time.sleep(0.3)  # A second signal would cut this short.
        mark("tidied")

def fork():
    await_mark("running")
    if not (pid := os.fork()):  # It holds every descriptor of the caller's.
        os.setpgid(0, 0)
        time.sleep(200)
        os._exit(0)
    os.setpgid(pid, pid)
    mark("forked", pid)

os.setpgid(0, 0)
threading.Thread(target=fork).start()
ac.spawn(main, 1)
"""


async def test_a_closure_runs_under_a_running_loop_and_a_lost_rank_is_left_out():
    rows = np.random.default_rng(0).normal(size=(2, 300_000))

    @dataclass
    class Result:
        rank: int
        total: np.ndarray
        device: str

        def count_rows(self):
            return len(rows)

    async def main(comm):
        if comm.rank == 2:
            die()
        print(f"größe {len(rows)}\n" * 20_000, end="unfinished")
        os.write(2, b"from C \xff\n")
        return Result(comm.rank, await comm.all_reduce(rows[comm.rank]), comm.device)

    out, err = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    descriptors, children = psutil.Process().num_fds(), psutil.Process().children()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        results = ac.spawn(main, 3, devices=["cpu"] * 3, on_failure="shrink")

    assert [(type(each), each.rank, each.device) for each in results] == [
        (Result, rank, "cpu") for rank in range(2)
    ]
    for rank, result in enumerate(results):
        np.testing.assert_array_equal(result.total, rows.sum(axis=0))
        assert out.getvalue().count(f"[{rank}] größe 2\n") == 20_000
        assert f"[{rank}] unfinished\n" in out.getvalue()
        assert f"[{rank}] from C \\ufffd\n".encode() in err.buffer.getvalue()
    rows = []
    assert results[0].count_rows() == 0  # The class has not been replaced by a rank's copy.
    assert psutil.Process().num_fds() <= descriptors
    assert set(psutil.Process().children()) <= set(children)


async def test_a_rank_is_replaced_in_a_spawn_from_another_thread():
    def healed():
        with ac.connect() as comm:
            state = {"token": os.getpid()}
            if not comm.joined_late:
                state = comm.sync(state).wait()
                if comm.rank == 0:
                    die()
                with contextlib.suppress(ac.MembershipChanged):
                    comm.barrier().wait()
            return comm.rank, comm.joined_late, sync_until_size(comm, state, 2)["token"]

    results = await asyncio.to_thread(ac.spawn, healed, 2)
    token = results[1][2]
    assert results == [(0, True, token), (1, False, token)]


def test_the_first_cause_reaches_the_caller_and_not_the_errors_that_follow():
    def look_up():
        return {}["missing"]

    def main(comm):
        comm.sync({}).wait()  # So rank 1 is replaced, and the job counts only rank 0's error.
        if comm.rank == 1:
            look_up()
        with contextlib.suppress(ac.MembershipChanged):
            comm.barrier().wait()
        await_replacement()
        comm.barrier().wait()

    def await_replacement():
        node = psutil.Process().parent()
        until(lambda: any(is_replacement(child) for child in node.children()))

    def is_replacement(process):
        with contextlib.suppress(psutil.Error):
            return process.environ().get("ACTORCOMM_INCARNATION") == "1"

    with pytest.raises(ac.JobFailed, match="rank 1 failed with KeyError: 'missing'") as caught:
        ac.spawn(main, 2)
    error = caught.value
    assert (error.rank, repr(error.__cause__), error.results) == (1, "KeyError('missing')", {})
    assert re.findall(r", in (\w+)", error.traceback) == ["main", "look_up"]
    assert error.traceback in str(error)
    assert "rank 0 failed with MembershipChanged" in str(error)


def test_a_cell_whose_exception_and_result_do_not_pickle(monkeypatch, capsys):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, CELL.splitlines(True), "<cell 1>"))
    exec(compile(CELL, "<cell 1>", "exec"), cell := {"__name__": "__main__"})
    with pytest.raises(ac.JobFailed, match=r"rank 0 failed with Awkward: 1 \\udcff 2") as caught:
        ac.spawn(cell["main"], 3)
    assert (caught.value.__cause__, caught.value.results) == (None, {2: "fine"})
    assert '"<cell 1>", line 10, in main\n    raise Awkward(1, 2)\n' in caught.value.traceback
    assert "[1] What fn returned cannot be sent to the caller" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_survivable", "is_aftermath", "blamed"),
    [(False, False, 0), (True, True, 0), (True, False, 1)],
)
def test_a_kill_is_to_blame_unless_the_job_went_on(is_survivable, is_aftermath, blamed):
    crash = RAISED + msgspec.msgpack.encode(Crash("Error", "", None, is_aftermath))
    losses = tuple(Loss(Member(rank, 0), "has died", True, is_survivable) for rank in range(2))
    with pytest.raises(ac.JobFailed, match=f"^rank {blamed} "):
        conclude(Verdict(1, (), True, losses), [Exit(Member(1, 0), 1, crash)])


def test_all_start_again_and_only_the_last_start_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "7")

    def outlast_rank_0(attempt):
        mark(tmp_path / f"deaf in {attempt}")
        pid = int(await_mark(tmp_path / attempt))
        until(lambda: not psutil.pid_exists(pid))

    def main():
        attempt, is_first = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"] == "0"
        assert os.environ["WORLD_SIZE"] == "2"
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if is_first:
            await_mark(tmp_path / f"deaf in {attempt}")  # Or SIGTERM might end rank 1 too soon.
            mark(tmp_path / attempt, os.getpid())
            if attempt == "0":
                return "outdated"
            raise RuntimeError("as our backend does") from ac.MembershipChanged("", {1: "left"})
        outlast_rank_0(attempt)
        if attempt == "0":
            die()
        raise KeyError("why rank 1 has left")

    with pytest.raises(ac.JobFailed, match="rank 1 failed with KeyError") as caught:
        ac.spawn(main, 2, restart_all=True, restarts=1)
    assert caught.value.results == {}


def test_a_result_that_the_job_has_gone_on_without_is_left_out():
    exits = [Exit(Member(rank, 0), 0, RETURNED + b"K%c." % rank) for rank in (2, 1, 0)]
    verdict = Verdict(0, (), True, (Loss(Member(1, 0), "was lost with node 1", False),))
    assert conclude(verdict, exits) == [0, 2]


@pytest.mark.parametrize(
    ("fn", "n", "options", "message"),
    [
        (lambda comm: 1, 0, {}, "n must be a whole number, 1 or more"),
        (lambda comm: 1, 2000, {}, "at most 1024 ranks"),
        (lambda comm: 1, 2, {"min_ranks": 3}, "min_ranks is 3, but n is only 2"),
        (lambda comm: 1, 2, {"devices": "01"}, "devices must be a list"),
        (lambda comm: 1, 2, {"devices": [0]}, "2 ranks but 1 devices"),
        (lambda comm: 1, 2, {"on_failure": "ignore"}, "on_failure must be one of"),
        (lambda comm, x: 1, 2, {"args": (1,)}, r"'args' is no option of spawn\(\).*partial"),
        (lambda comm, x: 1, 2, {}, "fn must take comm or nothing"),
        (None, 2, {}, "fn must be a function"),
        (lambda lock=threading.Lock(): 1, 2, {}, "fn cannot be sent.*lock"),  # noqa: B008
    ],
)
def test_a_bad_call_is_refused_by_the_caller(fn, n, options, message):
    with pytest.raises(ac.InvalidArgument, match=message):
        ac.spawn(fn, n, **options)


def run_script(jobs, tmp_path, code):
    (script := tmp_path / "script.py").write_text(code)
    job = jobs.prepare(run_script)
    job.command(script, program=[sys.executable])
    return job


def test_the_manuals_script_needs_no_main_guard(jobs, tmp_path):
    code = re.search(r"```py\n(.*?)```", (ROOT / "docs/spawn.md").read_text(), re.S)[1]
    job = run_script(jobs, tmp_path, code)
    assert job.exit_code() == 0, job.output
    assert job.output.endswith("[10, 10]\n")


def test_a_module_that_spawns_on_import_does_not_do_so_in_every_rank(tmp_path, monkeypatch):
    code = "import actorcomm as ac\ndef main(): pass\nac.spawn(main, 1)"
    (tmp_path / "beside.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ac.JobFailed, match=r"calls spawn\(\) when it is imported"):
        importlib.import_module("beside")


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGKILL)],
    ids=["Ctrl-C", "SIGINT to the caller alone", "SIGKILL"],
)
def test_nothing_outlasts_the_caller(jobs, tmp_path, monkeypatch, send, number):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    job = run_script(jobs, tmp_path, ENDLESS)
    fork = psutil.Process(int(await_mark(job.folder / "forked")))
    try:
        family = [psutil.Process(int(pid)) for pid in await_mark(job.folder / "running").split()]
        send(job.node.pid, number)
        assert job.exit_code() == -number, job.output
        if number == signal.SIGINT:
            assert all(map(is_gone, family[:2]))
            assert (job.folder / "tidied").exists()
        until(lambda: all(map(is_gone, family)), "the job's processes to end")
    finally:
        fork.kill()
    assert not list((tmp_path / "tmp").iterdir())
    assert {path.name for path in job.folder.iterdir()} <= {
        "output-0",
        "running",
        "forked",
        "tidied",
    }
