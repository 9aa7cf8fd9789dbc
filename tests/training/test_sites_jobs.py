"""LocalSGD and FederatedAveraging on real processes, with real signals."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from tests.jobs import await_mark, die, mark
from tests.training import problem
from tests.training.sites import DILOCO, SITES, agreed, assert_as_serial, make, record


def with_a_kill_and_a_drain(comm):
    """Rank 0 dies inside a round. Once it has been replaced, rank 2 gets SIGTERM."""
    (params, trainer), own = make(comm, "LocalSGD", "adam", DILOCO), SITES[comm.rank]
    history = trainer.extra["history"]
    for round_ in trainer.rounds(len(own), max_rounds=100_000):
        for indices in round_:
            round_.add(*problem.gradients_and_loss(params, own[indices]))
            if (comm.rank, round_.index) == (0, 2):
                die()
        history.append(record(round_))
        if round_.contributors == (0, 1):
            break
        if comm.rank == 2 and round_.index > 2 and len(round_.contributors) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05 * (len(round_.contributors) < 3))
    return params, history


def test_diloco_goes_on_through_a_kill_a_replacement_and_a_drain(jobs):
    results = jobs.run(with_a_kill_and_a_drain, 3)
    params, history = agreed(results)
    assert list(results) == [0, 1]
    assert [each["index"] for each in history if each["lost"]] == [2]
    assert_as_serial(params, history, "LocalSGD", inner="adam", outer=DILOCO)


def with_a_stuck_client(comm):
    """Rank 0 hangs in round 1 until the others have ended round 3, in which rank 2 dies."""
    import cupy

    is_gpu = comm.device != "cpu"
    place, fetch = (cupy.asarray, cupy.asnumpy) if is_gpu else (np.array, np.array)
    options = {"place": place, "deadline": 0.3, "checkpoint_dir": "saved", "checkpoint_every": 1}
    params, trainer = make(comm, "FederatedAveraging", "adam", DILOCO, **options)
    own, history = SITES[comm.rank], trainer.extra["history"]
    for round_ in trainer.rounds(len(own), max_rounds=1000):
        if (comm.rank, round_.index) == (2, 3):
            die()
        for indices in round_:
            here = {name: fetch(each) for name, each in params.items()}
            gradients, loss = problem.gradients_and_loss(here, own[indices])
            round_.add({name: place(each) for name, each in gradients.items()}, loss)
            if comm.rank == 0 and round_.index >= 1 and not Path("ended").exists():
                await_mark("ended")
        history.append(record(round_))
        if round_.index == 3:
            mark("ended")
        if round_.index > 3 and round_.contributors == (0, 1):
            break
    return {name: fetch(each) for name, each in params.items()}, history


def test_rounds_end_without_a_client_that_is_stuck_on_its_gpu(jobs, gpus):
    job = jobs.start(with_a_stuck_client, 3, restarts=0, environment=gpus(3))
    params, history = agreed(job.results())
    assert all(0 in each["late"] for each in history[1:4])
    assert "round 2 has ended without the late rank" in job.output
    assert_as_serial(params, history, "FederatedAveraging", inner="adam", outer=DILOCO)
