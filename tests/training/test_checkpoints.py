"""A trainer's checkpoints and its export, with real processes and real signals."""

import fcntl
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.storage import plain
from tests.jobs import await_mark, die, mark, until
from tests.training import problem
from tests.training.checkpointing import (
    TOP_3,
    before_writing,
    drafts,
    flat,
    has_step,
    make_trainer,
    saved_steps,
    train,
    unbroken,
)

VERSION_1 = Path(__file__).parent / "checkpoint-version-1"


def trains(comm, folder, steps, options):
    return train(comm, folder.format(rank=comm.rank), steps, **options)


def saves_5_and_10(comm, folder):
    def in_save(step, file):
        if step == 10 and file.name == "state":
            print("half written", flush=True)
            await_mark("never")

    def after_step(done):
        if done == 6 and comm.index == 0:
            until(lambda: has_step(folder, 5))

    before_writing(in_save)
    return train(comm, folder, 10, after_step, checkpoint_every=5)


def test_a_job_that_is_killed_in_the_save_of_step_10_loads_5_and_saves_10_again(jobs, tmp_path):
    killed = jobs.start(saves_5_and_10, 2, str(folder := tmp_path / "run"))
    killed.node.await_output("half written")
    killed.node.kill()
    with open(folder / ".actorcomm-lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # It is free once the ranks have died with their node.
    assert (saved_steps(folder), len(drafts(folder))) == ([5], 1)
    with ac.connect() as comm:
        taken, weights = train(comm, folder, 10, checkpoint_every=5)
    assert (taken, saved_steps(folder), drafts(folder)) == ([5, 6, 7, 8, 9], [5, 10], [])
    np.testing.assert_allclose(weights, unbroken(10), rtol=1e-12)


def loses_its_writer(comm):
    if comm.rank == 0:
        before_writing(lambda step, file: die() if file.name == "state" else None)
    return train(comm, "run", 4, codec=TOP_3)


def test_the_last_save_is_taken_again_when_its_writer_is_killed(jobs):
    job = jobs.start(loses_its_writer, 2, restarts=0)
    assert [*job.results()] == [1]
    assert (saved_steps(job.folder / "run"), drafts(job.folder / "run")) == ([4], [])


def notes_samples(comm, folder, stops):
    trainer, params = make_trainer(comm, folder, global_batch=6, micro_batch=2)
    for step in trainer.steps(24):
        for indices in step:
            step.add(*problem.gradients_and_loss(params, indices))
            for index in indices:
                Path(f"{folder}-used-{index}-{step.index}-{comm.rank}-{stops}").touch()
        if stops and step.index == 1:
            print("two steps done", flush=True)
            until(lambda: comm._engine.standing.is_draining)
    return flat(params)


def test_sigterm_saves_the_step_and_fewer_ranks_use_each_other_sample_once(jobs, tmp_path):
    from actorcomm.testing import simulate

    def used():
        return sorted(int(file.name.split("-")[2]) for file in tmp_path.glob("run-used-*"))

    stopped = jobs.start(notes_samples, 3, str(folder := tmp_path / "run"), True)
    stopped.node.await_output("(?s)(two steps done.*){3}")
    stopped.node.send_signal(signal.SIGTERM)
    stopped.exit_code()
    assert "Traceback" not in stopped.output
    assert (saved_steps(folder), len(used())) == ([2], 12)
    simulate(lambda comm: notes_samples(comm, folder, False), 2)
    assert used() == [*range(24)]


def falls_short_of_ranks(comm, place):
    """Rank 1 dies after step 3: before that step's boundary, or between it and its sync."""

    def after_step(done):
        if done == 3 and comm.rank == 1 and place == "boundary":
            die()
        if done == 3 and comm.rank == 1:
            comm._custody.sync = lambda *arguments, **options: die()

    train(comm, "run", 100, after_step)


@pytest.mark.parametrize(
    ("place", "waiting", "stopped"), [("boundary", [3], [3]), ("sync", [], [4])]
)
def test_sigterm_saves_a_job_that_waits_for_more_ranks(jobs, place, waiting, stopped):
    flags = ["--min-ranks", 2, "--listen", "127.0.0.1:0", "--shutdown", 600]
    job = jobs.start(falls_short_of_ranks, 2, place, restarts=0, flags=flags)
    job.node.await_output("waiting for more ranks")
    until(lambda: saved_steps(job.folder / "run") == waiting)
    job.node.send_signal(signal.SIGTERM)
    job.exit_code()
    assert saved_steps(job.folder / "run") == stopped


def steps_beside_a_stuck_disk(comm):
    """Rank 2 dies, and is replaced, while the save of step 2 cannot end."""
    before_writing(lambda step, file: (mark("writing"), await_mark("released")))

    def after_step(done):
        if done == 3 and comm.rank == 2 and not comm.joined_late:
            await_mark("writing")
            die()
        if not any(member.incarnation for member in comm._engine.standing.members):
            time.sleep(0.01)
            return None
        assert comm.all_reduce(1).wait() == 3
        assert saved_steps("run") == []
        comm.barrier().wait()
        return "break"

    return train(comm, "run", 10**6, after_step, checkpoint_every=2)[0][-1]


def leaves_and_releases_the_disk():
    with ac.connect() as comm:
        last = steps_beside_a_stuck_disk(comm)
        if comm.rank == 0:  # the writer
            threading.Timer(0.2, mark, ["released"]).start()
    assert comm.rank != 0 or saved_steps("run") == [2]
    return last


def test_a_stuck_disk_holds_up_no_step_or_admission_and_its_save_outlasts_a_break(jobs, tmp_path):
    job = jobs.start(leaves_and_releases_the_disk, 3)
    [last] = set(job.results().values())
    assert last > 3
    with ac.connect() as comm:
        taken, weights = train(comm, job.folder / "run", 4)
    assert taken == [2, 3]
    np.testing.assert_allclose(weights, unbroken(4), rtol=1e-12)


def test_without_a_shared_disk_either_hosts_folder_can_be_lost(jobs, tmp_path):
    """The residuals of a codec come back too, or the bits would differ."""
    from actorcomm.testing import simulate

    folders, options = str(tmp_path / "host-{rank}"), {"codec": TOP_3}
    first = simulate(lambda comm: trains(comm, folders, 4, options), [1, 1]).values
    assert saved_steps(tmp_path / "host-0") == saved_steps(tmp_path / "host-1") == [4]
    shutil.rmtree(tmp_path / "host-0")
    second = jobs.run(trains, [1, 1], folders, 8, options)
    _, weights = simulate(lambda comm: train(comm, None, 8, **options), [1, 1]).values[0]
    assert second == {rank: ([4, 5, 6, 7], weights) for rank in first}
    assert (saved_steps(tmp_path / "host-0"), saved_steps(tmp_path / "host-1")) == ([8], [4, 8])


def exports_through_a_death(comm):
    write = plain.write

    def half_write(file, tensors, scratch):
        write(scratch / "unfinished", tensors, scratch)
        die()

    if comm.rank == 0:
        plain.write = half_write
    trainer, _ = make_trainer(comm, None)
    return trainer.export("shared" if comm.rank < 2 else "own/weights.safetensors")


def test_an_export_reaches_each_disk_though_its_writer_is_killed(jobs):
    from safetensors import safe_open

    job = jobs.start(exports_through_a_death, 3, restarts=0)
    files = {1: job.folder / "shared/model.safetensors", 2: job.folder / "own/weights.safetensors"}
    assert job.results() == files
    for file in files.values():
        assert os.listdir(file.parent) == [file.name]
        with safe_open(file, "numpy") as opened:
            assert opened.metadata() == {"format": "pt"}
            found = {name: opened.get_tensor(name).tolist() for name in opened.keys()}  # noqa: SIM118
        assert found == {name: w.tolist() for name, w in problem.make_params().items()}


def trains_on_gpus(folder):
    import cupy

    def run(where, steps):
        with ac.connect() as comm:
            params = {name: cupy.asarray(w) for name, w in problem.make_params().items()}
            where = where and f"{where}-{comm.rank}"
            options = {"global_batch": 12, "codec": TOP_3, "checkpoint_dir": where}
            trainer = ac.ArrayTrainer(comm, params, ac.optim.AdamW(lr=0.02), **options)
            for step in trainer.steps(problem.N_SAMPLES, max_steps=steps):
                for indices in step:
                    on_host = {name: w.get() for name, w in params.items()}
                    gradients, loss = problem.gradients_and_loss(on_host, indices)
                    step.add({name: cupy.asarray(g) for name, g in gradients.items()}, loss)
            exported = trainer.export("model").read_bytes()
            comm.barrier().wait()
            return step.index, exported

    run(folder, 2)
    shutil.rmtree(f"{folder}-0", ignore_errors=True)
    return run(folder, 4) == run(None, 4), saved_steps(f"{folder}-1")


def test_state_and_residuals_on_gpus(jobs, gpus):
    results = jobs.run(trains_on_gpus, 2, "host", environment=gpus(2))
    assert results == {0: (True, [2, 4]), 1: (True, [2, 4])}


def test_a_torch_model_resumes_and_is_exported_under_its_own_names(tmp_path):
    import torch
    from safetensors.torch import load_file

    from actorcomm.torch import Trainer

    data = torch.utils.data.TensorDataset(torch.arange(48.0).reshape(12, 4) / 48)

    def run(folder, steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        )
        model[2].weight = model[0].weight
        model.register_buffer("turned", torch.arange(6).reshape(2, 3).T.to(torch.bfloat16))
        optimizer, taken = torch.optim.AdamW(model.parameters(), lr=0.1), []
        with ac.connect() as comm:
            trainer = Trainer(comm, model, optimizer, global_batch=4, checkpoint_dir=folder)
            for step in trainer.steps(data, max_steps=steps):
                for (x,) in step:
                    step.backward((model(x) - x).square().mean())
                taken.append(step.index)
            return taken, model.state_dict(), load_file(trainer.export(tmp_path / "model"))

    run(tmp_path / "run", 2)
    taken, _, exported = run(tmp_path / "run", 5)
    assert taken == [2, 3, 4]
    torch.testing.assert_close(exported, dict(run(None, 5)[1]), rtol=0, atol=0)


def test_version_1_stays_readable(tmp_path):
    """Never write this checkpoint again: users have ones like it.

    Two ranks saved it after `train(comm, folder, 3, codec=TOP_3, extra={"best": 0.25})`.
    """
    from actorcomm.testing import simulate

    def resumes(comm):
        extra = {"best": None}
        return *train(comm, tmp_path / "run", 6, codec=TOP_3, extra=extra), extra

    shutil.copytree(VERSION_1, tmp_path / "run")
    taken, weights, extra = simulate(resumes, 2).values[1]
    assert (taken, extra) == ([3, 4, 5], {"best": 0.25})
    _, expected = simulate(lambda comm: train(comm, None, 6, codec=TOP_3), 2).values[1]
    np.testing.assert_allclose(weights, expected, rtol=1e-9)
