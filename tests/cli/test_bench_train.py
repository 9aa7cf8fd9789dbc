"""The benchmark of training, at a length that shows only that it works."""

import json
import os

import numpy as np
import pytest

from actorcomm import ActorcommError, InvalidArgument
from actorcomm.cli.bench.train import command, contest, disturbances, memory, report, sleeper


def figures_of(jobs, *options):
    job = jobs.command("bench", "train", *options, "--json")
    assert job.exit_code(170) == 0, job.output
    return json.loads(job.output)


def test_the_trainer_and_ddp_end_at_the_same_weights(jobs, capsys):
    figures = figures_of(jobs, "--parts", "mlp", "--rounds", 2, "--steps", 1)["mlp"]
    rates, sizes = figures["steps_per_second"], figures["memory"]
    assert figures["speed"] == pytest.approx(rates["actorcomm"] / rates["DDP"])
    assert figures["weight_difference"] < 1e-4
    assert sizes["gradient_bytes"] == 4 * (785 * 2048 + 2049 * 2048 + 2049 * 10)
    # Weights, gradients and momentum
    assert min(sizes["peak_bytes_per_rank"].values()) > 3 * sizes["gradient_bytes"]
    report.print_contest(figures)
    assert "target 1.20x" in capsys.readouterr().out


def test_a_kill_and_a_slow_rank_cost_no_sample(jobs, capsys):
    figures = figures_of(jobs, "--parts", "kills,balance", "--kills", 1, "--period", 1)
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
