"""`actorcomm run`: arguments, output, exit codes and replacement."""

import os
import sys
import time

import pytest

import actorcomm as ac
from tests.jobs import await_mark, die, mark, until


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "träin me.py"
        path.write_text(code)
        return path

    return write


def test_all_that_follows_the_script_is_the_scripts(jobs, script):
    path = script("import sys; print(sys.argv[1:])")
    job = jobs.command("run", "-n", 2, path, "-n", 5, "--help", "--", "a b")
    assert job.exit_code() == 0
    expected = [f"[{rank}] ['-n', '5', '--help', '--', 'a b']" for rank in range(2)]
    assert sorted(job.output.splitlines()) == expected


def test_a_module_can_be_run_and_options_may_follow_it(jobs):
    job = jobs.command("run", "-m", "calendar", "-t", "text", "2000", "1")
    assert job.exit_code() == 0
    assert "[0]     January 2000" in job.output


def test_lines_are_whole_and_carry_their_rank(jobs, script):
    code = (
        "import os, sys\n"
        "rank = os.environ['ACTORCOMM_RANK']\n"
        "for _ in range(500): print(rank * 50, rank * 50, sep='')\n"
        "os.write(2, b'bar 1\\rbar 2\\r\\n\\xff no newline')\n"
    )
    job = jobs.command("run", "-n", 3, script(code))
    assert job.exit_code() == 0
    lines = [line for r in "012" for line in [f"[{r}] {r * 100}"] * 500]
    lines += [f"[{r}] {text}" for r in "012" for text in ("bar 1", "bar 2", "\ufffd no newline")]
    assert sorted(job.output.splitlines()) == sorted(lines)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["-n", 2, "missing.py"], "there is no script 'missing.py'"),
        (["python", "train.py"], "leave out `python`"),
        (["-m", "no_such_module"], "there is no module 'no_such_module'"),
        (["--nproc_per_node", 2, "train.py"], "no option --nproc_per_node; the number of ranks"),
        (["-np", 2, "train.py"], "no option -np; the number of ranks on this host is -n"),
        (["--restart", "train.py"], "no option --restart; see `actorcomm run --help`"),
        (["-n", 2], "name a script to run"),
        (["--master-port", 0, "-m", "this"], "--master-port must be from 1 to 65535"),
        (["-n", 0, "-m", "this"], "the number of ranks must be a whole number, 1 or more"),
        (["--restarts", -1, "-m", "this"], "restarts must be"),
    ],
)
def test_a_bad_command_gets_one_clear_line(jobs, arguments, text):
    job = jobs.command("run", *arguments)
    assert job.exit_code() == 2
    [line] = job.output.splitlines()
    assert text in line


def one_raises(comm):
    if comm.rank == 1:
        raise ValueError("the first cause")
    comm.barrier().wait()


# Any other node would take a writer that is held up for 50 ms for stuck, and go on without it.
PATIENT_NODE = (
    "import actorcomm.node.console as console, runpy; console.NOTICE_PATIENCE_S = 60; "
    "runpy.run_module('actorcomm', run_name='__main__')"
)


def test_the_first_cause_of_a_failure_is_shown_first(jobs):
    job = jobs.prepare(one_raises)
    job.add_node(3, "--restarts", 3, program=[sys.executable, "-c", PATIENT_NODE])
    assert job.exit_code() == 1
    lines = job.output.splitlines()
    assert lines[0].startswith(
        "[node] rank 1 failed with ValueError: the first cause (test_run.py:"
    )
    assert "[1] ValueError: the first cause" in lines
    summary = lines[lines.index("[node] the job failed. First cause first:") + 1 :]
    assert "rank 1 failed with ValueError" in summary[0]
    assert all("MembershipChanged" in line for line in summary[1:])
    assert len(summary) == 3


def ending(how):
    rank = int(os.environ["ACTORCOMM_RANK"])
    if how == "raises before connecting" and rank == 1:
        raise ImportError
    with ac.connect(on_failure="shrink") as comm:
        comm.barrier().wait()
        if rank == 0 and how == "is killed after the last operation":
            mark("done")
            await_mark("gone")
            return
        if rank == 1 and how == "is killed after the last operation":
            await_mark("done")
            die()
        if rank == 1 and how != "fails after leaving":
            {"is killed": die, "exits hard": lambda: os._exit(3)}.get(how, lambda: sys.exit(4))()
        comm.barrier().wait()
    if rank == 1:
        sys.exit(5)


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ("is killed", 0),
        ("exits hard", 0),
        ("calls exit", 4),
        ("raises before connecting", 1),
        ("fails after leaving", 5),
        ("is killed after the last operation", 137),
    ],
)
def test_the_exit_code_when_the_other_rank_ends_well(jobs, how, code):
    job = jobs.start(ending, 2, how)
    until(lambda: "[node] rank 1" in job.output or job.node.poll() is not None)
    mark(job.folder / "gone")
    assert job.exit_code() == code, job.output
    assert 0 in job.returned()


def crashes_a_few_times(comm, times):
    comm.sync({}).wait()
    if comm.rank == 1 and int(os.environ["ACTORCOMM_INCARNATION"]) < times:
        raise RuntimeError("again")
    while not os.path.exists("enough"):
        comm.sync({}).wait()
        time.sleep(0.01)
        if comm.rank == 1:
            mark("enough")


def test_a_crash_that_was_replaced_is_no_failure(jobs):
    job = jobs.start(crashes_a_few_times, 2, 2, restarts=2)
    assert job.exit_code() == 0, job.output
    assert "replacing rank 1 (restart 2 of 2)" in job.output


def test_a_crash_loop_ends_with_the_users_error(jobs):
    job = jobs.start(crashes_a_few_times, 2, 99, restarts=2)
    until(lambda: "rank 1 is not replaced: --restarts is 2" in job.output)
    mark(job.folder / "enough")
    assert job.exit_code() == 1
    assert job.output.count("[1] RuntimeError: again") == 3
    last_words = job.output.partition("rank 1 has used up its restarts. Its last crash:")[2]
    assert 'raise RuntimeError("again")' in last_words


def all_die(comm):
    comm.sync({}).wait()
    die()


def test_a_job_whose_ranks_all_die_fails(jobs):
    assert jobs.start(all_die, 3).exit_code() == 137


def sums(comm, mine, other):
    mark(mine)
    await_mark(other)
    return comm.all_reduce(1).wait()


def test_two_jobs_at_once_keep_apart(jobs, tmp_path):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    first, second = jobs.start(sums, 2, a, b), jobs.start(sums, 3, b, a)
    assert set(first.results().values()) == {2}
    assert set(second.results().values()) == {3}


def test_a_script_without_the_command_gets_the_whole_line(jobs):
    job = jobs.command("-n", 2, "my train.py")
    assert job.exit_code() == 2
    assert "write `actorcomm run -n 2 'my train.py'`" in job.output


FAULTY_NODE = (
    "import actorcomm.node.{module} as module, runpy; module.{method} = lambda *_: 1 / 0; "
    "runpy.run_module('actorcomm', run_name='__main__')"
)


def start_faulty_node(job, module, method, *arguments):
    program = [sys.executable, "-c", FAULTY_NODE.format(module=module, method=method)]
    return job.command("run", *arguments, *job.script, program=program)


def leaves(comm):
    """That waits for the node's answer."""


def test_a_fault_in_hearing_a_rank_ends_the_node(jobs):
    node = start_faulty_node(jobs.prepare(leaves), "control_links", "ControlLinks._hear")
    assert node.exit_code() == 1
    assert "ZeroDivisionError" in node.output


def test_a_fault_in_hearing_another_node_ends_the_node(jobs):
    job, address = jobs.prepare(leaves), f"127.0.0.1:{jobs.reserve_port()}"
    flags = "--listen", address, "--start-ranks", 2
    node = start_faulty_node(job, "delegate", "Delegate._hear", *flags)
    job.add_node(1, "--join", address)
    assert node.exit_code() == 1
    assert "ZeroDivisionError" in node.output
