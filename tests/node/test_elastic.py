"""Ranks and nodes that are told to leave, and a job that must not get too small."""

import multiprocessing
import os
import re
import signal
import time

import actorcomm as ac
from tests.jobs import await_mark, die, mark

CHANGE = r"\[node\] step (\d+): (.*)\. Now (\d+) ranks?, [\d.]+ m?s lost\n"


def changes(node):
    return [(int(step), what, int(size)) for step, what, size in re.findall(CHANGE, node.output)]


def steps_until_alone(comm):
    """Nothing is caught, so a step that is cut short fails the job."""
    state, worker = {"step": 0, "sizes": []}, None
    while (state := comm.sync(state).wait())["sizes"][-1:] != [1]:
        if worker is None:  # It stands for a loader's.
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[90])
            worker.daemon = True
            worker.start()
        if (comm.rank, state["step"]) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)
        if (comm.rank, state["step"]) == (2, 5):
            os.kill(os.getppid(), signal.SIGTERM)
        while comm.rank >= 2 and state["step"] == 5 and not comm._engine.standing.is_draining:
            time.sleep(0.01)
        time.sleep(0.02)
        assert worker.is_alive()
        state = {"step": state["step"] + 1, "sizes": [*state["sizes"], comm.all_reduce(1).wait()]}
    worker.terminate()
    worker.join()
    return state["sizes"], worker.exitcode


def forks_without_a_warning():
    import warnings

    warnings.filterwarnings("ignore", ".*multi-threaded.*")
    with ac.connect() as comm:
        return steps_until_alone(comm)


def test_sigterm_drains_a_rank_or_a_node_between_two_steps(jobs):
    job = jobs.start(forks_without_a_warning, [2, 2])
    assert job.exit_codes() == [0, 143], job.output
    assert job.returned() == {0: ([4, 4, 4, 3, 3, 3, 1], -signal.SIGTERM)}
    [first, last] = changes(job.node)
    assert first == (3, "rank 1 drained", 3)
    assert last == (6, "ranks 2, 3 drained", 1)
    assert "Traceback" not in job.output


def has_its_own_way(comm):
    heard = []
    if comm.rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    comm.sync({}).wait()
    comm.barrier().wait()
    if comm.rank == 0:
        os.kill(os.getppid(), signal.SIGTERM)
    while not heard:
        time.sleep(0.01)
    return "heard"


def test_a_users_handler_gets_the_signal_and_a_step_without_end_is_cut_short(jobs):
    job = jobs.start(has_its_own_way, 2, flags=["--shutdown", 3])
    assert job.exit_code() == 143
    assert job.returned() == {0: "heard"}
    assert "killing rank 1, which has not ended 3 s after SIGTERM; raise --shutdown" in job.output


def dies_at(comm, deaths):
    state = {"step": 0, "sizes": []}
    while (state := comm.sync(state).wait())["step"] < 6:
        life = f"{comm.rank}.{os.environ['ACTORCOMM_INCARNATION']}"
        if deaths.get(life) == state["step"]:
            die()
        try:
            size = comm.all_reduce(1).wait()
        except ac.MembershipChanged:
            mark("lost")
            continue
        state = {"step": state["step"] + 1, "sizes": [*state["sizes"], size]}
    return state["sizes"]


def test_below_min_ranks_the_job_waits_for_a_replacement_or_fails_if_there_is_none(jobs):
    job = jobs.start(dies_at, 2, {"1.0": 2, "1.1": 4}, restarts=1, flags=["--min-ranks", 2])
    assert job.exit_code() == 1
    assert job.output.count("waiting for more ranks: the job has 1 of 2 ranks") == 2
    assert "fewer than 2 ranks, and none can be replaced; raise --restarts" in job.output
    told = "; ".join(f"{what} at {step}" for step, what, _ in changes(job.node))
    assert re.match(r"rank 1 was killed by SIGKILL( at 2)?; rank 1 joined at 2", told)


def test_below_min_ranks_the_job_waits_for_another_node(jobs):
    job = jobs.start(dies_at, [1, 1], {"1.0": 2}, restarts=0, flags=["--min-ranks", 2])
    job.node.await_output("waiting for more ranks")
    job.join(1)
    assert job.results() == {0: [2] * 6, 2: [2] * 6}


def test_a_job_that_waits_for_ranks_can_still_be_drained(jobs):
    flags = ["--min-ranks", 2, "--listen", "127.0.0.1:0", "--shutdown", 600]
    job = jobs.start(dies_at, 2, {"1.0": 2}, restarts=0, flags=flags)
    await_mark(job.folder / "lost")
    job.node.await_output("waiting for more ranks")
    job.node.terminate()
    assert job.exit_code() == 143
    assert "Traceback" not in job.output


def starts_slowly(gate):
    if os.environ["ACTORCOMM_RANK"] == "1":
        await_mark(gate)
    with ac.connect() as comm:
        state, steps_while_draining = {"author": comm.rank}, 0
        while (state := comm.sync(state).wait()) and comm.rank == 0:
            mark("running")
            steps_while_draining += comm._engine.standing.is_draining
            if steps_while_draining == 3:
                mark("stayed")
            time.sleep(0.02)
        return state


def drain_the_only_holder(jobs, gate, shutdown):
    job = jobs.start(starts_slowly, [1], gate, flags=["--shutdown", shutdown])
    await_mark(job.folder / "running")
    job.join(1)
    job.node.terminate()
    return job


def test_the_only_holder_drains_once_a_newcomer_that_was_starting_has_the_state(jobs):
    job = drain_the_only_holder(jobs, "stayed", 60)
    assert job.exit_codes() == [143, 0], job.output
    assert job.returned() == {1: {"author": 0}}


def test_if_that_newcomer_never_comes_it_still_drains_and_no_node_reports_success(jobs):
    job = drain_the_only_holder(jobs, "never", 4)
    assert job.exit_codes() == [143, 143], job.output
    assert "killing" not in job.output
