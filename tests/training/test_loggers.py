"""What loggers are told through changes of leader, and what TensorBoard's readers make of it."""

import math
import os
import resource
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from tests.jobs import ROOT, await_mark, die, mark
from tests.training import problem, sites

STEPS, BATCH = 12, 10


class Run:
    """Both of TensorBoard's readers, which stay open as they do in a running server."""

    def __init__(self, folder):
        self._scalars = event_accumulator.EventAccumulator(str(folder))
        self._tensors = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0})

    def read(self):
        scalars, tensors = self._scalars.Reload(), self._tensors.Reload()
        tags = scalars.Tags()["scalars"]
        run = {tag: [(each.step, each.value) for each in scalars.Scalars(tag)] for tag in tags}
        for tag, points in run.items():
            assert [each.step for each in tensors.Tensors(tag)] == [step for step, _ in points]
        return run


def assert_whole(run, losses):
    for name in ("loss", "test/index", "ranks"):
        assert [step for step, _ in run[name]] == list(range(len(losses))), name
    assert [value for _, value in run["loss"]] == pytest.approx(losses, rel=1e-6)
    assert all(step == value for step, value in run["test/index"])


def train(comm, log, steps=STEPS, inside=None, after=None, weight=None, **options):
    params, rule = problem.make_params(), ac.optim.SGD(**problem.RULES["SGD"])
    options = {"global_batch": BATCH, "shuffle": False, "log": log} | options
    trainer = ac.ArrayTrainer(comm, params, rule, **options)
    for step in trainer.steps(problem.N_SAMPLES, max_steps=steps):
        for indices in step:
            sleep(0.05)
            if inside:
                inside(step)
            gradients, loss = problem.gradients_and_loss(params, indices)
            step.add({n: step.loss_scale * each for n, each in gradients.items()}, loss, weight)
        if after:
            after(step)
        if step.shares:
            trainer.log({"test/index": step.index})
    return trainer


@pytest.fixture(scope="module")
def history():
    """Each step's loss and gradient norm, in one process."""
    params, state, history = problem.make_params(), {}, []
    for batch in problem.unshuffled(BATCH, 3)[:STEPS]:
        gradients, loss = problem.gradients_and_loss(params, batch)
        history.append((loss, math.sqrt(sum((each**2).sum() for each in gradients.values()))))
        sites.descend(params, gradients, state, "SGD", problem.RULES["SGD"])
    return history


@pytest.fixture
def losses(history):
    return [loss for loss, _ in history]


def test_the_leader_alone_logs_what_is_known(history):
    def job(comm):
        calls = []
        train(comm, lambda *call: calls.append(call))
        return calls

    calls = simulate(job, 2).values
    assert calls[1] == []
    assert calls[0][1::2] == [(index, {"test/index": index}) for index in range(STEPS)]
    for index, (step, scalars) in enumerate(calls[0][::2]):
        assert step == index
        assert (scalars["loss"], scalars["grad_norm"]) == pytest.approx(history[index])
        assert (scalars["ranks"], scalars["failures"], scalars["goodput"]) == (2, 0, 1)
        assert scalars["seconds/compute"] == pytest.approx(0.05)
        assert scalars["samples_per_second"] == pytest.approx(BATCH / 0.05, rel=0.1)
        assert not {"loss_scale", "tokens_per_second", "seconds/forward"} & set(scalars)
        assert {*map(type, scalars.values())} == {float}


def test_rates_scales_tokens_and_steps_without_weight():
    calls = {}

    def log(step, scalars):
        calls.setdefault(step, scalars)

    options = {
        "log_every": 5,
        "loss_scale": ac.LossScale(initial=8.0),
        "scheduler": lambda n: 0.1 / 2**n,
    }
    simulate(lambda comm: train(comm, log, weight=30, **options), 1)
    assert [step for step, scalars in calls.items() if "loss" in scalars] == [0, 5, 10]
    assert (calls[5]["learning_rate"], calls[5]["loss_scale"]) == (0.1 / 32, 8)
    assert calls[5]["tokens_per_second"] == pytest.approx(30 / 0.05, rel=0.1)
    assert calls[5]["seconds/compute"] == pytest.approx(0.05)
    calls.clear()
    simulate(lambda comm: train(comm, log, steps=1, weight=0), 1)
    assert not {"loss", "grad_norm"} & set(calls[0])


def dying_leader(comm):
    def fatal(step, scalars):
        if (step, comm.rank, comm.joined_late) == (3, 0, False):
            die()
        if comm.rank == 1:
            mark("taken over")

    if comm.joined_late:  # Or it might lead at once.
        await_mark("taken over")
    params, log = problem.make_params(), [fatal, ac.TensorBoard("run")]
    rule, extra = ac.optim.SGD(lr=0.001), {"losses": [], "led": 0}
    trainer = ac.ArrayTrainer(comm, params, rule, global_batch=BATCH, log=log, extra=extra)
    for step in trainer.steps(problem.N_SAMPLES, max_steps=10**6):
        for indices in step:
            step.add(*problem.gradients_and_loss(params, indices))
        trainer.log({"test/index": step.index})
        extra["losses"].append(step.loss)
        extra["led"] += step.index > 3 and comm.leader == 0
        if extra["led"] == 3:
            break
        time.sleep(0.05 * (comm.size == 1))
    return extra["losses"]


def test_a_real_sigkill_between_a_commit_and_its_write(jobs):
    job = jobs.start(dying_leader, 2)
    losses, run = job.results()[0], Run(job.folder / "run").read()
    assert "SIGKILL" in job.output
    assert_whole(run, losses)
    assert len(os.listdir(job.folder / "run")) == 3
    assert (run["failures"][2][1], run["failures"][-1][1]) == (0, 1)


@pytest.mark.parametrize("when", ["unwritten", "written", "between", "inside", "drain", "last"])
def test_a_change_of_leader_leaves_each_step_once(when, tmp_path, losses):
    live, seen, fatal_step = Run(tmp_path), [], STEPS - 1 if when == "last" else 3

    def job(comm):
        def strike(index, *moments):
            if (index, comm.rank, comm.joined_late) == (fatal_step, 0, False) and when in moments:
                comm.drain() if when == "drain" else inject(Kill(0))
                sleep(0.01)

        def note(step, scalars):
            seen.extend((step, name) for name in scalars)
            live.read()
            strike(step, "written" if "test/index" in scalars else None)

        train(
            comm,
            [lambda step, _: strike(step, "unwritten", "last"), ac.TensorBoard(tmp_path), note],
            inside=lambda step: strike(step.index, "inside", "drain"),
            after=lambda step: strike(step.index, "between"),
        )
        return comm.leader

    leaders = simulate(job, 3).values
    assert leaders[2] == (1 if when in ("drain", "last") else 0)
    assert_whole(live.read(), losses)
    assert_whole(run := Run(tmp_path).read(), losses)
    twice = {step for (step, _), count in Counter(seen).items() if count > 1}
    assert twice == ({3} if when in ("written", "between") else set())
    assert run["failures"][-1][1] == (when != "drain")


@pytest.mark.parametrize("seed", range(4))
def test_two_leaders_die_at_any_point(seed, tmp_path, losses):
    faults = [Kill(0, at=0.15, during=5), Kill(1, at=0.15 + 0.03 * seed, during=5)]
    options = {"zero_stage": seed % 2, "replicas": 3}
    simulate(
        lambda comm: train(comm, ac.TensorBoard(tmp_path), **options), 3, faults=faults, seed=seed
    )
    assert_whole(run := Run(tmp_path).read(), losses)
    assert run["failures"][-1][1] == 2


def test_a_replacement_that_leads_at_once_writes_what_the_dead_one_did_not(tmp_path, losses):
    def job(comm):
        def fatal(step, scalars):
            if (step, comm.rank, comm.joined_late) == (3, 0, False):
                inject(Kill(0))
                sleep(0.01)

        leaders = set()

        def wait(step):
            leaders.add(comm.leader)
            sleep(1)

        train(comm, [fatal, ac.TensorBoard(tmp_path)], after=wait)
        return leaders

    assert simulate(job, 2).values[1] == {0}
    assert_whole(run := Run(tmp_path).read(), losses)
    assert run["failures"][-1][1] == 1


def test_a_resume_hides_the_steps_after_its_checkpoint(tmp_path, losses):
    folder, saves = tmp_path / "run", {"checkpoint_dir": tmp_path / "saves", "checkpoint_every": 4}
    folder.mkdir()
    (folder / "events.out.tfevents.9000000000.a-host-with-a-wrong-clock").touch()

    def crash(step):
        if step.index == 6:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        simulate(lambda comm: train(comm, ac.TensorBoard(folder), after=crash, **saves), 2)
    live = Run(folder)
    assert live.read()["loss"][-1][0] == 6
    simulate(lambda comm: train(comm, ac.TensorBoard(folder), **saves), 3)
    simulate(lambda comm: train(comm, ac.TensorBoard(folder), **saves).log({"final": 1}), 1)
    assert_whole(run := live.read(), losses)
    assert [value for _, value in run["ranks"]] == [2] * 4 + [3] * 8
    assert run["final"] == [(STEPS - 1, 1)]
    simulate(lambda comm: train(comm, None, **saves), 1)  # The checkpoint knows of no logger.


@pytest.mark.parametrize("victim", [0, 1])
def test_a_fall_back_hides_the_steps_that_are_taken_again(victim, tmp_path, losses, caplog):
    options = {"zero_stage": 1, "replicas": 1, "checkpoint_every": 4}

    def job(comm):
        def fatal(step):
            if (step.index, comm.rank, comm.joined_late) == (7, victim, False):
                inject(Kill(victim))

        log = ac.TensorBoard(tmp_path / "run")
        train(comm, log, inside=fatal, checkpoint_dir=tmp_path / "saves", **options)

    simulate(job, 3)
    assert "falls back from step 7 to the checkpoint of step 4" in caplog.text
    assert_whole(run := Run(tmp_path / "run").read(), losses)
    assert run["goodput"][-1][1] < 0.9


@pytest.mark.parametrize("method", ["LocalSGD", "FederatedAveraging"])
def test_rounds_are_logged_through_a_death_and_by_a_late_leader(method, tmp_path):
    def job(comm):
        options = {"deadline": 1.0} if method == "FederatedAveraging" else {}
        params, trainer = sites.make(comm, method, log=ac.TensorBoard(tmp_path), **options)
        own, losses = sites.SITES[comm.rank], []
        for round_ in trainer.rounds(len(own), max_rounds=8):
            is_first = comm.rank == 0 and not comm.joined_late
            for indices in round_:
                sleep(2.5 if is_first and round_.index == 1 else 0.02)
                round_.add(*problem.gradients_and_loss(params, own[indices]))
            if is_first and round_.index == 5:
                inject(Kill(0))
                sleep(0.01)
            trainer.log({"test/index": round_.index})
            losses.append(round_.loss)
        return losses

    losses = simulate(job, 3).values[2]
    assert_whole(run := Run(tmp_path).read(), losses)
    assert run["learning_rate"][0][1] == pytest.approx(0.05)


def test_a_failing_logger_is_warned_of_once_and_ranks_may_differ(tmp_path, losses, caplog):
    (tmp_path / "file").touch()

    def spoil(step, scalars):
        scalars.clear()
        raise ValueError("no luck")

    loggers = [spoil, ac.TensorBoard(tmp_path / "file" / "run"), ac.TensorBoard(tmp_path / "run")]
    simulate(lambda comm: train(comm, None if comm.rank else loggers, log_every=comm.rank + 1), 2)
    assert_whole(Run(tmp_path / "run").read(), losses)
    assert caplog.text.count("failed at step") == 2
    assert "no luck" in caplog.text


def test_a_torn_record_costs_no_later_step_and_names_stay_text(tmp_path):
    board, name = ac.TensorBoard(tmp_path), "a \"b\" 'c'\n<script>[red]é/../%s{0}"
    board(0, {name: 1.0})
    (file,), limits = tmp_path.iterdir(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (file.stat().st_size + 9, 0):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                board(1, {name: 2.0})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    board(2, {name: 1e300})
    assert Run(tmp_path).read() == {name: [(0, 1), (2, math.inf)]}
    assert len(os.listdir(tmp_path)) == 2


def test_bad_input_is_refused():
    async def later(step, scalars): ...

    def job(comm):
        for log in ("folder", ac.TensorBoard, later, [print, 1]):
            with pytest.raises(ac.InvalidArgument, match="log must be a plain function"):
                train(comm, log)
        with pytest.raises(ac.InvalidArgument, match="log_every"):
            train(comm, print, log_every=0)
        trainer = train(comm, None, steps=1)
        for scalars, words in [
            (0.5, "must be a dict"),
            ({1: 1}, "must be text"),
            ({"\ud800": 1}, "must be text"),
            ({"loss": 1}, "logs 'loss' itself"),
            ({"a": "1"}, "one number"),
            ({"a": np.ones(2)}, "one number"),
        ]:
            with pytest.raises(ac.InvalidArgument, match=words):
                trainer.log(scalars)

    simulate(job, 1)
    with pytest.raises(ac.InvalidArgument, match="path of a folder"):
        ac.TensorBoard(None)


def test_the_library_is_loaded_only_when_asked_for():
    script = """if True:
        import sys, actorcomm as ac
        ac.ArrayTrainer, ac.TensorBoard
        assert "tensorboard" not in sys.modules
        sys.modules["tensorboard"] = None
        try:
            ac.TensorBoard("run")
        except ac.Unavailable as error:
            print(error)
        del sys.modules["tensorboard"]
        ac.TensorBoard("run")
        assert "torch" not in sys.modules
    """
    assert b"[metrics]" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
