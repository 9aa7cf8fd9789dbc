"""The benchmark of training, at a length that shows only that it works.

Importing torch takes seconds, so of the parts that need it only one runs in processes of its own.
"""

import contextlib
import json
import os
from types import SimpleNamespace

import numpy as np
import pytest

from actorcomm import ActorcommError, InvalidArgument
from actorcomm.cli.bench.train import (
    bubble,
    bubble_rank,
    command,
    contest,
    contest_rank,
    disturbances,
    footprint,
    footprint_rank,
    memory,
    ranks,
    report,
    sleeper,
    workloads,
)
from actorcomm.testing import simulate
from actorcomm.torch.parallel import Mesh
from tests.cli.plotted import texts_in
from tests.cli.small_contest_rank import make_workload


def figures_of(jobs, *options):
    job = jobs.command("bench", "train", *options, "--json")
    assert job.exit_code(170) == 0, job.output
    return json.loads(job.output)


def test_stage_3_and_fsdp2_end_at_the_same_weights(monkeypatch, capsys):
    def start_ranks(name, count, module, *settings):
        return ranks.start_ranks(name, count, "small_contest_rank", *settings)

    monkeypatch.setattr(ranks, "__package__", "tests.cli")
    monkeypatch.setattr(contest, "start_ranks", start_ranks)
    command.train("zero3", rounds=1, steps=1, as_json=True)
    figures = json.loads(capsys.readouterr().out)["zero3"]
    rates = figures["steps_per_second"]
    assert figures["speed"] == pytest.approx(rates["actorcomm"] / rates["FSDP2"])
    assert figures["weight_difference"] < 1e-4
    report.print_contest(figures)
    assert "target 1.00x" in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted({each.model for each in contest.CONTESTS.values()}))
def test_each_full_sized_model_fits_its_data(name):
    work = workloads.make_workload(name)
    inputs, labels = work.dataset[:1]
    assert workloads.mean_loss(work.model(inputs), labels).isfinite()


def answer_here(monkeypatch, part, answers):
    """`answers(*settings, **order)` takes the place of a part's processes."""

    def start_ranks(name, count, module, *settings):
        crew = SimpleNamespace(name=name, accept=lambda: None)
        crew.ask_all = lambda **order: answers(*settings, **order)
        return contextlib.nullcontext(crew)

    monkeypatch.setattr(part, "start_ranks", start_ranks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")  # from importing its ZeRO
@pytest.mark.parametrize("part", ["mlp", "zero1", "ddp-mlp"])
def test_each_other_rival_agrees_with_our_side_on_one_rank(part, monkeypatch, tmp_path, capsys):
    def answers(library, part, optimizer, threads, steps=None):
        if steps:
            return [contest_rank.take_turn(sides[library], steps)]
        state = sides[library].whole_state()
        return [contest_rank.save_weights(part, state, f"{tmp_path}/{library}.npy")]

    answer_here(monkeypatch, contest, answers)
    monkeypatch.setattr(contest_rank, "make_workload", make_workload)
    for module in (contest, contest_rank):
        monkeypatch.setattr(module, "RANKS", 1)
    _, optimizer, target, rival, stage, is_backend = contest.CONTESTS[part]
    with contest_rank.with_trainer(make_workload(part), optimizer, stage) as ours:
        monkeypatch.setenv("ACTORCOMM_RANK", "0")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = f"{tmp_path}/store"
        backend = "actorcomm" if is_backend else "gloo"
        work = make_workload(part)
        with contest_rank.with_torch(backend, work, optimizer, stage, store) as theirs:
            sides = {contest.OURS: ours, rival: theirs}
            command.train(part, rounds=2, steps=1, plot=tmp_path / "plot.svg")
    assert rival in texts_in(tmp_path / "plot.svg")
    printed = capsys.readouterr().out
    assert f"beside {rival} on Gloo" in printed
    assert ("DDP on our backend" in printed) == is_backend
    assert f"target {target:.2f}x" in printed
    assert ("a rank's peak memory" in printed) == (not stage)


def test_memory_is_measured_at_each_stage_beside_its_formula(monkeypatch, capsys):
    answer_here(monkeypatch, footprint, lambda *settings: [footprint_rank.measure(*settings)])
    monkeypatch.setattr(footprint, "WIDTH", 8)
    monkeypatch.setattr(footprint, "LAYERS", 1)
    figures = footprint.run_footprint()
    formulas = [job["formula_bytes"] / figures["parameters"] for job in figures["jobs"]]
    assert formulas == [16, 10, 12, 7, 10, 4, 8]
    assert figures["loss_difference"] < 1e-4
    assert len(command.panel_of("memory", figures).series["formula"]) == len(formulas)
    report.print_footprint(figures)
    assert capsys.readouterr().out.count("± 20%") == 6
    with pytest.raises(ActorcommError, match="different losses"):
        footprint.compare_losses([[5.0, 4.0], [5.0, 4.01]])


def test_both_schedules_give_the_right_gradients_and_a_bubble(monkeypatch, capsys, tmp_path):
    def answers(chunk_s, schedule):
        def stage(comm):
            return bubble_rank.take_step(comm, Mesh(comm, pipeline=4), schedule, chunk_s)

        return [*simulate(stage, 4).values.values()]

    answer_here(monkeypatch, bubble, answers)
    command.train("bubble", steps=1, sleep=0.001, plot=tmp_path / "plot.svg")
    assert {"gpipe", "1f1b"} <= {*texts_in(tmp_path / "plot.svg")}
    assert capsys.readouterr().out.count("target 27.3% ± 5 points") == 2
    stages = [{"began": 0, "ended": 11}, {"began": 1, "ended": 10}]
    assert bubble.idle_share(stages, chunk_s=1) == pytest.approx(3 / 11)
    with pytest.raises(ActorcommError, match="gradients are off"):
        bubble.check_gradients([{"error": 0.0}, {"error": np.nan}])


def test_a_kill_and_a_slow_rank_cost_no_sample(jobs, capsys, tmp_path):
    options = ["--kills", 1, "--period", 1, "--plot", tmp_path / "plot.svg"]
    figures = figures_of(jobs, "--parts", "kills,balance", *options)
    assert {"of living ranks", "unbalanced"} <= {*texts_in(tmp_path / "plot.svg")}
    kills, balance = figures["kills"], figures["balance"]
    assert len(kills["absences_s"]) == 1
    assert 0 < kills["share_of_all_ranks"] < kills["share_of_living_ranks"] <= 1
    assert (kills["samples_lost"], kills["samples_repeated"]) == (0, 0)
    assert balance["unbalanced"]["shares"] == [64] * 4
    assert 0 < balance["unbalanced"]["share_of_ideal"] <= 0.4  # All wait for the slow one.
    assert sum(balance["balanced"]["shares"]) == 256
    report.print_kills(kills)
    report.print_balance(balance)
    printed = capsys.readouterr().out
    assert "target 90%" in printed
    assert "target 85%" in printed


@pytest.mark.parametrize(("option", "choice"), [("parts", "balance"), ("optimizer", "adamw")])
def test_an_unknown_name_gets_the_choices(option, choice):
    with pytest.raises(InvalidArgument, match=choice):
        command.train(**{option: "resnet"})


def audit_after(batches, damage=1.0):
    params = sleeper.make_params()
    for batch in batches:
        for name, gradient in sleeper.gradients(params, batch, step_s=0).items():
            params[name] -= sleeper.LEARNING_RATE * gradient
    params["weights"][-1] *= damage
    return sleeper.audit(params, len(batches))


def test_the_audit_finds_a_wrong_sample_or_weight():
    batches = np.arange(3 * sleeper.GLOBAL_BATCH).reshape(3, -1)
    disturbances.check_audit(audit_after(batches))
    with pytest.raises(ActorcommError, match=r"off by 0\.001"):
        disturbances.check_audit(audit_after(batches, damage=1.001))
    batches[2, 0] = 0
    with pytest.raises(ActorcommError, match="1 samples were lost and 1 repeated"):
        disturbances.check_audit(audit_after(batches))


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_one_rank_with_other_weights_fails_the_contest(tmp_path, wrong):
    def answer(value):
        np.save(path := tmp_path / f"{value}.npy", np.full(4, value))
        return {"path": path, "moved": 1.0}

    with pytest.raises(ActorcommError, match="different weights"):
        contest.compare_weights([answer(1.0), answer(wrong)], [answer(1.0)] * 2)


def test_the_peak_includes_memory_that_is_gone_again():
    memory.reset_peak()
    np.ones(128 << 20, np.uint8)
    assert memory.peak_bytes() - memory.held_bytes(os.getpid()) > 100 << 20
