"""When a trainer saves, and what faults of ranks and disks do to that, on a virtual clock."""

import errno
import os
import re
import shutil
from functools import partial

import numpy as np
import pytest

import actorcomm as ac
from actorcomm import storage
from actorcomm.actors.platform import this_thread
from actorcomm.storage import Checkpoint, Draft, Marker
from actorcomm.testing import Kill, inject, now, simulate, sleep
from actorcomm.training.checkpoints import contents, export_model
from actorcomm.training.checkpoints.layout import Seat, in_rounds, lay_out
from actorcomm.training.script import block_on
from tests.storage.samples import flip
from tests.training import problem
from tests.training.checkpointing import (
    TOP_3,
    before_writing,
    drafts,
    flat,
    make_trainer,
    saved_steps,
    train,
    unbroken,
)

ALL = {"checkpoint_keep": None}
DEATHS = 4


def a_second(done):
    sleep(1)


def run(folder, steps, ranks=2, after_step=a_second, job=None, **options):
    """Each step takes a second. A `{rank}` in the folder gives each rank a disk of its own."""

    def on_rank(comm):
        return train(comm, str(folder).format(rank=comm.rank), steps, after_step, **options)

    return simulate(on_rank, ranks, **(job or {})).values


def refusal(folder, ranks=2, steps=9):
    def job(comm):
        with pytest.raises(ac.CheckpointError) as caught:
            train(comm, str(folder).format(rank=comm.rank), steps)
        return str(caught.value), comm.all_reduce(1).wait()

    texts, sizes = zip(*simulate(job, ranks).values.values(), strict=True)
    assert len(sizes) == sizes[0] == sizes[-1]
    return texts[-1]


def disk_is_full(step, file):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(file))


# When it saves


def test_by_steps_and_at_the_end_and_only_the_newest_stay(tmp_path):
    run(tmp_path / "all", 11, checkpoint_every=3, **ALL)
    run(tmp_path / "some", 11, checkpoint_every=3)
    assert saved_steps(tmp_path / "all") == [3, 6, 9, 11]
    assert saved_steps(tmp_path / "some") == [6, 9, 11]
    assert run(tmp_path / "some", 11)[1][0] == []
    assert saved_steps(tmp_path / "some") == [6, 9, 11]


def test_by_time(tmp_path):
    run(tmp_path, 9, checkpoint_seconds=3.5, **ALL)
    assert saved_steps(tmp_path) == [4, 8, 9]


def test_a_slow_disk_delays_saves_and_no_steps(tmp_path, monkeypatch):
    before_writing(lambda step, file: sleep(1.7), monkeypatch.setattr)  # for each of two parts
    times = {}

    def after_step(done):
        times[done] = now()
        sleep(1)

    run(tmp_path, 10, after_step=after_step, checkpoint_every=1, **ALL)
    assert times[10] - times[1] == pytest.approx(9, abs=0.1)
    assert saved_steps(tmp_path) == [1, 5, 9, 10]
    for name in storage.find(tmp_path)[:2]:
        shutil.rmtree(tmp_path / name)
    # Training had changed the weights by the time that those of step 5 were written.
    np.testing.assert_allclose(run(tmp_path, 7)[0][1], unbroken(7), rtol=1e-12)


def test_async_for_saves_and_resumes(tmp_path):
    async def job(comm):
        trainer, params = make_trainer(comm, tmp_path, checkpoint_every=2, **ALL)
        async for step in trainer.steps(problem.N_SAMPLES, max_steps=5):
            async for indices in step:
                step.add(*problem.gradients_and_loss(params, indices))
        return flat(params)

    run(tmp_path, 3)
    np.testing.assert_allclose(simulate(job, 3).values[2], unbroken(5), rtol=1e-12)
    assert saved_steps(tmp_path) == [3, 4, 5]


def drain(folder, drainers, **job):
    """They drain after step 2. Returns each rank's last step, and what was saved when it left."""
    left = {}

    def on_rank(comm):
        def after_step(done):
            left[comm.rank] = done, saved_steps(folder)
            if done == 2 and comm.rank in drainers:
                comm.drain()
            sleep(1)

        try:
            train(comm, folder, 12, after_step)
        except (ac.Drained, ac.CheckpointError):
            left[comm.rank] = left[comm.rank][0], saved_steps(folder)

    simulate(on_rank, 3, **job)
    return left


def test_a_rank_that_drains_stays_until_its_checkpoint_is_whole(tmp_path, monkeypatch):
    before_writing(lambda step, file: sleep(1.2), monkeypatch.setattr)
    assert drain(tmp_path / "one", [0]) == {0: (5, [2]), 1: (12, [2]), 2: (12, [2])}
    assert drain(tmp_path / "all", [0, 1, 2]) == dict.fromkeys(range(3), (2, [2]))


@pytest.mark.parametrize("fault", [disk_is_full, lambda step, file: sleep(1000)])
def test_a_failing_disk_holds_up_no_drain_for_long(tmp_path, monkeypatch, caplog, fault):
    before_writing(fault, monkeypatch.setattr)
    assert drain(tmp_path / "all", [0, 1, 2], op_timeout=2) == dict.fromkeys(range(3), (2, []))
    assert drain(tmp_path / "one", [1], op_timeout=2)[1][0] < 12
    assert re.search(r"step 2 failed on rank 0 \((No space|.* took over op_timeout)", caplog.text)


# Deaths


@pytest.mark.parametrize("disks", ["shared", "host-{rank}"])
def test_a_death_anywhere_among_saves_leaves_only_whole_ones(tmp_path, monkeypatch, disks):
    before_writing(lambda step, file: sleep(1e-4), monkeypatch.setattr)
    for seed in range(DEATHS):
        folder, victim = tmp_path / str(seed), seed % 3
        job = {"faults": [Kill(victim, during=60)], "seed": seed, "restarts": seed % 2}
        job["on_failure"] = "shrink" if seed % 4 == 3 else "raise"
        options = {"checkpoint_every": 1, "codec": TOP_3}
        values = run(folder / disks, 4, [1, 1, 1], lambda done: None, job, **options)
        assert len({tuple(weights) for _, weights in values.values()}) == 1
        newest = [saved_steps(each)[-1:] for each in folder.iterdir()]
        assert newest.count([4]) >= (1 if disks == "shared" else 2)
        assert run(folder / disks, 4, 3, **options)[0] == ([], values[(victim + 1) % 3][1])


@pytest.mark.parametrize("name", ["begin_or_join", "write", "hand_in", "publish"])
def test_a_save_whose_writer_dies_is_taken_again_at_the_next_step(tmp_path, monkeypatch, name):
    real, doomed = getattr(Draft, name), []

    def then_die(*arguments):
        result = real(*arguments)
        if this_thread.platform in doomed:
            inject(Kill(0))
        return result

    def job(comm):
        doomed.extend([this_thread.platform] * (comm.rank == 0))
        return train(comm, tmp_path, 7, a_second, checkpoint_every=4, **ALL)

    monkeypatch.setattr(Draft, name, then_die)
    simulate(job, 3, restarts=0)
    assert saved_steps(tmp_path) == [4] * (name == "publish") + [5, 7]


def test_a_replacement_takes_over_the_writing_in_step_with_the_others(tmp_path):
    def job(comm):
        def after_step(done):
            if done == 6 and comm.rank == 0 and not comm.joined_late:
                inject(Kill(0))
            sleep(1)

        return train(comm, tmp_path / str(comm.rank), 13, after_step, checkpoint_every=4, **ALL)

    simulate(job, [1, 1])
    assert saved_steps(tmp_path / "0") == saved_steps(tmp_path / "1") == [4, 8, 12, 13]


def test_a_death_while_resuming_raises_nothing(tmp_path):
    run(tmp_path / "saved/0", 3, 3)
    expected = unbroken(4)
    for seed in range(DEATHS):
        shutil.copytree(tmp_path / "saved", folder := tmp_path / str(seed))
        job = {"faults": [Kill(1 + seed % 2, during=12)], "seed": seed, "restarts": 0}
        for taken, weights in run(folder / "{rank}", 4, [1, 1, 1], job=job).values():
            assert taken == [3]
            np.testing.assert_allclose(weights, expected, rtol=1e-12)


# Disks


def test_a_write_error_warns_on_every_node_and_is_tried_again(tmp_path, monkeypatch, caplog):
    def fault(step, file):
        if step < 20 and file.name == "rank-2":
            disk_is_full(step, file)

    before_writing(fault, monkeypatch.setattr)
    run(tmp_path, 28, [2, 1], checkpoint_every=15, codec=TOP_3, **ALL)
    failed = re.findall(r"step (\d+) failed on rank 2 \(No space left", caplog.text)
    assert failed == ["15", "15", "17", "17"]
    assert (saved_steps(tmp_path), drafts(tmp_path)) == ([28], [])


def test_the_last_save_raises_on_all_if_no_copy_is_whole(tmp_path, monkeypatch):
    run(tmp_path, 2)
    before_writing(disk_is_full, monkeypatch.setattr)
    assert re.search(r"step 9 failed on rank \d \(No space left.*unharmed", refusal(tmp_path))
    assert (saved_steps(tmp_path), drafts(tmp_path)) == ([2], [])


def test_two_of_three_disks_get_a_copy_and_a_failing_one_gives_way(tmp_path, monkeypatch, caplog):
    def fault(step, file):
        if step == 6 and file.parts[-3] == "1":
            disk_is_full(step, file)

    before_writing(fault, monkeypatch.setattr)
    run(tmp_path / "{rank}", 6, [1, 1, 1], checkpoint_every=3, **ALL)
    assert [saved_steps(tmp_path / name) for name in "012"] == [[3, 6, 6], [3], [6]]
    assert caplog.text.count("step 6 lies on one disk only: it failed on rank 1") == 3


def test_a_folder_that_is_deleted_or_copied_is_still_told_from_others(tmp_path):
    def after_step(done):
        if done == 3:
            shutil.rmtree(tmp_path / "0", ignore_errors=True)
        sleep(1)

    run(tmp_path / "{rank}", 4, [1, 1], after_step, checkpoint_every=2)
    shutil.copytree(tmp_path / "0", tmp_path / "copy-0")
    shutil.copytree(tmp_path / "0", tmp_path / "copy-1")
    run(tmp_path / "copy-{rank}", 5, [1, 1])
    assert saved_steps(tmp_path / "copy-0") == saved_steps(tmp_path / "copy-1") == [4, 5]
    assert len([*tmp_path.glob("copy-0/.actorcomm-disk-*")]) == 1


def test_copies_lie_on_different_hosts_and_the_far_parts_are_shared_out():
    seats = [Seat(rank, rank // 2, "ab"[rank // 4], "uvwwxx"[rank]) for rank in range(6)]
    first, second = lay_out(seats, range(6), ())
    assert (first.scribe, first.writers, second.scribe) == (0, {0}, 4)
    assert second.writer_of == {0: 5, 1: 4, 2: 5, 3: 4, 4: 4, 5: 5}
    assert in_rounds([second.writer_of]) == [{5: 0, 4: 1}, {5: 2, 4: 3}]
    assert [copy.scribe for copy in lay_out(seats[:4], (), ())] == [0, 2]


def test_one_writer_gets_all_seals_and_a_marker_is_one_disks(tmp_path):
    name, seal = storage.name_of(1, 1, 1, storage.new_token()), storage.Seal(1, "a")
    one, other = Draft.begin_or_join(tmp_path, name), Draft.begin_or_join(tmp_path, name)
    assert other.hand_in({"b": seal}, "ab") is None
    assert one.hand_in({"a": seal}, "ab") == {"a": seal, "b": seal}
    assert other.hand_in({}, "ab") is None
    (tmp_path / "link").symlink_to(tmp_path)
    here, linked, there = (
        Marker(tmp_path / at, "disk", "t").identify() for at in ("", "link", "x")
    )
    assert here == linked != there


# Resuming


def trains_11_parameters(comm, folder, steps):
    targets = np.random.default_rng(0).normal(size=(50, 11))
    params, taken = {"w": np.zeros(11)}, []
    adam = ac.optim.AdamW(lr=0.1)
    trainer = ac.ArrayTrainer(comm, params, adam, global_batch=12, checkpoint_dir=folder)
    for step in trainer.steps(len(targets), max_steps=steps):
        for indices in step:
            error = params["w"] - targets[indices]
            step.add({"w": 2 * error.mean(axis=0)}, (error**2).sum(axis=1).mean())
        taken.append(step.index)
    return taken, params["w"]


def test_three_ranks_save_and_one_two_or_four_go_on_as_if_unbroken(tmp_path):
    simulate(partial(trains_11_parameters, folder=(saved := tmp_path / "saved"), steps=7), 3)
    assert saved_steps(saved) == [7]
    with ac.connect() as comm:
        _, expected = trains_11_parameters(comm, None, 9)
    for ranks in (1, 2, 4):
        folder = shutil.copytree(saved, tmp_path / str(ranks))
        results = simulate(partial(trains_11_parameters, folder=folder, steps=9), ranks).values
        assert [taken for taken, _ in results.values()] == [[7, 8]] * ranks
        for _, weights in results.values():
            np.testing.assert_allclose(weights, expected, rtol=1e-12)
        assert saved_steps(folder) == [7, 9]


def owed(folder):
    """The sum of the residuals in the newest checkpoint."""
    newest = Checkpoint(folder / storage.find(folder)[0])
    [residuals] = contents.read(newest, [0], [0]).residuals.values()
    return np.concatenate([each.values.ravel() for each in residuals])


@pytest.mark.parametrize("ranks", [[1], [1, 1], [2, 3]])
def test_as_much_is_owed_at_another_size_and_from_one_hosts_disk(tmp_path, ranks):
    def pays(comm):
        trainer, params = make_trainer(comm, tmp_path / str(comm.rank), codec="topk:fraction=1")
        for step in trainer.steps(problem.N_SAMPLES, max_steps=4):
            for _ in step:
                step.add({name: np.zeros_like(w) for name, w in params.items()}, 0.0)
        return step.index, step.grad_norm

    run(tmp_path / "{rank}", 3, [1, 2], codec=TOP_3)
    shutil.rmtree(tmp_path / "1")
    assert (debt := np.linalg.norm(owed(tmp_path / "0"))) > 1
    paid = [*simulate(pays, ranks).values.values()]
    assert paid == [(3, pytest.approx(debt, rel=1e-9))] * sum(ranks)


def test_damage_is_skipped_for_the_other_copy_or_an_older_one(tmp_path, caplog):
    def resumes_at():
        shutil.copytree(tmp_path / "run", scratch := tmp_path / "scratch")
        caplog.clear()
        taken = run(scratch / "{rank}", 5, [1, 1], codec=TOP_3)[0][0]
        shutil.rmtree(scratch)
        return taken[0]

    run(tmp_path / "run/{rank}", 4, [1, 1], checkpoint_every=2, codec=TOP_3)
    flip(next(tmp_path.glob("run/0/*step4*/part-rank-1*")))
    assert resumes_at() == 4
    assert caplog.text.count("falling back to another copy") == 2
    flip(next(tmp_path.glob("run/1/*step4*/part-state*")))
    assert resumes_at() == 2
    assert re.search(r"part-state.* does not match .* falling back to \S+step2", caplog.text)
    for manifest in tmp_path.glob("run/*/*step2*/manifest.json"):
        manifest.unlink()
    assert "every checkpoint there is damaged" in refusal(tmp_path / "run/{rank}")


def test_folders_that_cannot_be_used_are_refused_before_any_step(tmp_path, monkeypatch):
    assert "nothing can be written there" in refusal(f"{__file__}/run")
    simulate(lambda comm: comm.checkpoint(tmp_path / "plain").wait(), 2)
    assert "is not a trainer's. Open it with connect(restore" in refusal(tmp_path / "plain")
    with monkeypatch.context() as later_release:
        later_release.setattr(contents, "VERSION", 2)
        run(folder := tmp_path / "run", 1)
    assert "of version 2, and this release reads up to version 1" in refusal(folder)
    assert "is one checkpoint" in refusal(folder / storage.find(folder)[0])
    with pytest.raises(ac.CheckpointError, match="is a trainer's"), ac.connect(restore=folder):
        pass


def test_a_folder_passes_to_a_later_trainer_and_is_not_shared(tmp_path, monkeypatch):
    before_writing(lambda step, file: sleep(5), monkeypatch.setattr)

    def job(comm):
        earliest, _ = make_trainer(comm, tmp_path)
        train(comm, tmp_path, 9, lambda done: "break" if done == 3 else None, checkpoint_every=2)
        with pytest.raises(ac.InvalidArgument, match="give each trainer a folder of its own"):
            next(earliest.steps(problem.N_SAMPLES))
        with pytest.raises(ac.InvalidArgument, match="is a trainer's checkpoint_dir"):
            comm.checkpoint(tmp_path)
        return train(comm, tmp_path, 4)[0]

    assert simulate(job, 2).values == {0: [2, 3], 1: [2, 3]}


def test_a_save_that_fails_after_a_break_is_logged(tmp_path, monkeypatch, caplog):
    before_writing(lambda *where: (sleep(5), disk_is_full(*where)), monkeypatch.setattr)
    run(tmp_path, 9, 2, lambda done: "break" if done == 3 else None, checkpoint_every=2)
    assert re.search(r"checkpoint of step 2 in .* failed: .*No space left", caplog.text)


# Exporting


def test_a_failed_export_raises_on_all_and_keeps_the_earlier_file(tmp_path, monkeypatch):
    good = {"w": np.ones(2)}

    def job(comm):
        def error(path, tensors):
            with pytest.raises(ac.CheckpointError) as caught:
                block_on(export_model(comm, *((path, tensors) if comm.rank else (tmp_path, good))))
            return str(caught.value)

        assert "must be the path of a folder" in error(None, good)
        assert "Not a directory" in error(f"{__file__}/model", good)
        assert "cannot name a tensor" in error(tmp_path, {"__metadata__": np.ones(1)})
        assert "which safetensors lacks" in error(tmp_path, {"w": np.ones(1, complex)})
        assert "is a list, and must be an array" in error(tmp_path, {"w": [1]})
        assert "on rank 0 (No space left" in error(tmp_path, good)

    (file := tmp_path / "model.safetensors").write_text("earlier")
    monkeypatch.setattr(storage.files, "write_tensors", lambda at, *_: disk_is_full(0, at))
    simulate(job, 2)
    assert (os.listdir(tmp_path), file.read_text()) == ([file.name], "earlier")


def test_a_replacement_joins_two_trainers_that_save_and_one_that_is_made_later(tmp_path):
    def job(comm):
        made = [make_trainer(comm, tmp_path / name, checkpoint_every=1) for name in "ab"]
        loops = [trainer.steps(problem.N_SAMPLES, max_steps=6) for trainer, _ in made]
        for steps in zip(*loops, strict=True):
            if (steps[0].index, comm.rank, comm.joined_late) == (1, 0, False):
                inject(Kill(0))
            for (_, params), step in zip(made, steps, strict=True):
                for indices in step:
                    step.add(*problem.gradients_and_loss(params, indices))
            sleep(0.1)
        return [*(flat(params) for _, params in made), train(comm, tmp_path / "c", 6)[1]]

    results = simulate(job, 2).values
    np.testing.assert_allclose([results[0], results[1]], [[unbroken(6)] * 3] * 2, rtol=1e-9)
    assert [saved_steps(tmp_path / name)[-1] for name in "abc"] == [6] * 3
