"""The sites' options work together, and their checkpoints stay readable."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from actorcomm.testing import Kill, inject, simulate, sleep
from tests.training import problem
from tests.training.sites import DILOCO, SITES, agreed, assert_as_serial, make, record, train

VERSION_1 = Path(__file__).parent / "checkpoint-version-1-sites"
ROUNDS, BREAK = 12, 2
_OF_BOTH = {"outer": DILOCO, "codec": "topk:fraction=1", "clip_norm": 1e9}
OPTIONS = {
    "LocalSGD": _OF_BOTH | {"scheduler": lambda updates: 0.05},
    "FederatedAveraging": _OF_BOTH | {"local_epochs": 2, "fraction": 0.7, "deadline": 0.5},
}
EVENTS = ("resume", "two calls", "log", "export", "slow", "death", "drain")


def check(method, features, folder, seed=0):
    options, logged = {n: each for n, each in OPTIONS[method].items() if n in features}, {}
    if "resume" in features:
        options["checkpoint_dir"] = folder / "run"
        simulate(partial(train, method=method, rounds=BREAK, **options), 2)
    if "log" in features:
        options["log"] = lambda index, scalars: logged.update({index: scalars.get("loss", np.nan)})

    async def job(comm):
        (params, trainer), own = make(comm, method, **options), SITES[comm.rank]
        for end in (4, ROUNDS) if "two calls" in features else (ROUNDS,):
            async for round_ in trainer.rounds(len(own), max_rounds=end):
                place = round_.index, comm.rank, comm.joined_late
                if "death" in features and place == (5, 0, False):
                    inject(Kill(0, during=4))
                if "drain" in features and place == (10, 2, False):
                    comm.drain()
                async for indices in round_:
                    sleep(0.7 if "slow" in features and place[:2] in ((3, 1), (5, 2)) else 0.02)
                    round_.add(*problem.gradients_and_loss(params, own[indices]))
                trainer.extra["history"].append(record(round_))
        exported = load_file(trainer.export(folder)) if "export" in features else params
        return exported, trainer.extra["history"]

    values = simulate(job, [2, 1], seed=seed, time_limit=200).values
    assert len(values) == 3
    assert "drain" not in features or values.pop(2) is None
    params, history = agreed(values)
    assert len(history) == ROUNDS
    epochs = options.get("local_epochs", 1)
    assert_as_serial(params, history, method, outer=options.get("outer"), epochs=epochs)
    for each in history[BREAK:] if "log" in features else ():
        assert repr(logged[each["index"]]) == each["loss"]


@pytest.mark.parametrize("method", OPTIONS)
def test_all_options_together_equal_a_serial_simulation(method, tmp_path):
    check(method, {*OPTIONS[method], *EVENTS}, tmp_path)


def test_a_job_may_resume_with_another_codec(tmp_path):
    for rounds, codec in enumerate(["powersgd:rank=2", "powersgd:rank=1", None], 1):
        options = {"rounds": rounds, "codec": codec, "checkpoint_dir": tmp_path}
        _, history = agreed(simulate(partial(train, method="LocalSGD", **options), 2).values)
    losses = [float(each["loss"]) for each in history]
    assert losses[2] < losses[0]


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """Never write it again. Three sites saved it after 2 rounds of the same."""
    run = partial(train, method="FederatedAveraging", inner="adam", outer=DILOCO, rounds=4)
    shutil.copytree(VERSION_1, tmp_path / "run")
    worked = set()
    resumed = partial(run, checkpoint_dir=tmp_path / "run", hook=lambda _, r: worked.add(r.index))
    params, history = agreed(simulate(resumed, 3).values)
    assert worked == {2, 3}
    assert_as_serial(params, history, "FederatedAveraging", inner="adam", outer=DILOCO)
