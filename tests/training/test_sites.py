"""LocalSGD and FederatedAveraging on arrays, against a serial simulation, on a virtual clock."""

import itertools
import re
import runpy
import shutil
from functools import partial

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.testing import Kill, inject, now, simulate, sleep
from actorcomm.training.sites import engine
from actorcomm.training.sites.plans import LocalEpochs
from tests.jobs import ROOT
from tests.training import problem
from tests.training.sites import (
    DILOCO,
    INNER,
    SITES,
    agreed,
    assert_as_serial,
    descend,
    make,
    record,
    train,
)


@pytest.mark.parametrize("method", ["LocalSGD", "FederatedAveraging"])
@pytest.mark.parametrize(
    ("inner", "outer"), [("adam", None), ("plain", {"lr": 1}), ("momentum", DILOCO)]
)
def test_it_equals_a_serial_simulation(method, inner, outer):
    run = partial(train, method=method, rounds=4, inner=inner, outer=outer)
    params, history = agreed(simulate(run, 3).values)
    assert [each["contributors"] for each in history] == [(0, 1, 2)] * 4
    assert_as_serial(params, history, method, inner=inner, outer=outer)
    if outer == {"lr": 1}:
        assert_as_serial(params, history, method, inner=inner)


def test_one_epoch_of_full_batches_is_one_step_on_the_pooled_data():
    run = partial(train, method="FederatedAveraging", rounds=3, batch_size=1000)
    (params, history), expected = agreed(simulate(run, 3).values), problem.make_params()
    for _ in range(3):
        gradients, _ = problem.gradients_and_loss(expected, np.arange(50))
        descend(expected, gradients, {}, *INNER["plain"])
    assert history[0]["weights"] == {0: 5, 1: 13, 2: 32}
    np.testing.assert_allclose(params["w"], expected["w"], rtol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_a_death_inside_any_exchange_leaves_the_survivors_agreed(seed):
    method, victim = ["LocalSGD", "FederatedAveraging"][seed % 2], seed // 2 % 3
    run = partial(train, method=method, inner="adam", outer=DILOCO)
    result = simulate(run, [2, 1], faults=[Kill(victim, at=0.1, during=4)], seed=seed)
    params, history = agreed(result.values)
    assert len(result.values) == 3
    assert any(victim not in each["contributors"] for each in history)
    assert history[-1]["contributors"] == (0, 1, 2)
    assert_as_serial(params, history, method, inner="adam", outer=DILOCO)


def test_the_sample_is_seeded_and_fair():
    run = partial(train, method="FederatedAveraging", fraction=0.6, local_epochs=2, seed=5)
    params, history = agreed(simulate(run, 3).values)
    plan = LocalEpochs(fraction=0.6)
    for each in history:
        assert each["sampled"] == each["contributors"] == plan.sample(5, each["index"], range(3))
        assert each["weights"] == {rank: len(SITES[rank]) for rank in each["sampled"]}
    assert_as_serial(params, history, "FederatedAveraging", epochs=2)
    draws = [plan.sample(5, index, range(10)) for index in range(500)]
    assert {len(each) for each in draws} == {6}
    assert all(250 < count < 350 for count in np.bincount(np.ravel(draws)))
    assert draws != [plan.sample(6, index, range(10)) for index in range(500)]
    assert len(LocalEpochs(fraction=0.01).sample(0, 0, range(3))) == 1


def test_sites_shuffle_and_seed_differently_and_each_epoch_anew():
    def run(comm):
        _, trainer = make(comm, "FederatedAveraging", shuffle=True, batch_size=9, local_epochs=2)
        seen = []
        for round_ in trainer.rounds(9, max_rounds=2):
            for indices in round_:
                seen.append((tuple(indices), round_.seed))
                round_.add({"w": None, "b": None}, 0)
        return seen

    orders, seeds = zip(*itertools.chain(*simulate(run, 2).values.values()), strict=True)
    assert len(set(orders)) == len(set(seeds)) == 8
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(9))}


def stuck(rank, index, seconds, then=lambda comm: None):
    """A hook under which that founder hangs once, in that round."""
    waiting = [True]

    def hook(comm, round_):
        if (comm.rank, round_.index, comm.joined_late) == (rank, index, False) and waiting:
            waiting.clear()
            then(comm)
            sleep(seconds)

    return hook


@pytest.mark.parametrize(
    ("seconds", "missed"), [(0.9, []), (1.1, [2]), (3.5, [2, 3, 4]), (500, [2, 3, 4, 5, 6, 7])]
)
def test_a_stuck_client_holds_up_no_round_past_its_deadline(seconds, missed):
    hook, ends = stuck(0, 2, seconds), {}

    def run(comm):
        result = train(comm, "FederatedAveraging", hook=hook, inner="adam", deadline=1)
        ends[comm.rank] = now()
        return result

    params, history = agreed(simulate(run, 3).values)
    assert [each["index"] for each in history if each["late"] == (0,)] == missed
    assert [each["index"] for each in history if 0 not in each["contributors"]] == missed
    assert ends[1] < len(missed) + 1
    assert_as_serial(params, history, "FederatedAveraging", inner="adam")


def test_a_stuck_client_costs_no_time_in_rounds_that_do_not_sample_it():
    options = {"hook": stuck(2, 0, 500), "deadline": 1, "fraction": 0.3, "rounds": 12}
    seed = next(n for n in itertools.count() if LocalEpochs(1, 0.3).sample(n, 0, range(3)) == (2,))
    ends = {}

    def run(comm):
        result = train(comm, "FederatedAveraging", seed=seed, **options)
        ends[comm.rank] = now()
        return result

    params, history = agreed(simulate(run, 3).values)
    skipped = [each["skipped"] for each in history]
    assert skipped == [each["sampled"] == (2,) == each["late"] for each in history]
    assert ends[0] == pytest.approx(sum(skipped), abs=0.5)
    assert_as_serial(params, history, "FederatedAveraging")


def test_the_others_wait_for_a_client_that_has_missed_too_many_rounds(monkeypatch):
    monkeypatch.setattr(engine, "MAX_MISSED_ROUNDS", 2)
    run = partial(train, method="FederatedAveraging", hook=stuck(1, 1, 50), deadline=1)
    _, history = agreed(simulate(run, 3).values)
    assert [each["index"] for each in history if each["late"]] == [1, 2]


def test_a_stuck_client_hands_the_common_model_and_its_missed_rounds_to_a_replacement():
    hook = stuck(0, 1, 4.5, then=lambda comm: inject(Kill(1, at=now() + 1.5)))
    run = partial(train, method="FederatedAveraging", hook=hook, outer=DILOCO, deadline=1)
    params, history = agreed(simulate(run, 2).values)
    assert history[2]["lost"] == (1,)
    assert history[2]["skipped"]
    assert (history[4]["contributors"], history[4]["late"]) == ((1,), (0,))
    assert_as_serial(params, history, "FederatedAveraging", outer=DILOCO)


@pytest.mark.parametrize("seconds", [0, 50])
def test_a_client_drains_even_while_it_is_stuck(seconds):
    hook = stuck(0, 2, seconds, then=lambda comm: comm.drain())
    result = simulate(partial(train, method="FederatedAveraging", hook=hook, deadline=1), 3)
    params, history = agreed({rank: result.values[rank] for rank in (1, 2)})
    assert result.exit_code == 0
    assert [len(each["sampled"]) for each in history] == [3] * 3 + [2] * 5
    assert history[2]["late"] == ((0,) if seconds else ())
    assert not any(each["lost"] for each in history)
    assert_as_serial(params, history, "FederatedAveraging")


def test_a_deadline_allows_collectives_only_outside_the_loop():
    def run(comm):
        _, trainer = make(comm, "FederatedAveraging", deadline=1)
        for round_ in trainer.rounds(4, max_rounds=2):
            for _ in round_:
                round_.add({"w": None, "b": None}, 0)
            with pytest.raises(ac.InvalidArgument, match="a late site may be rounds behind"):
                comm.barrier()
        return comm.all_reduce(1).wait()

    assert simulate(run, 2).values == {0: 2, 1: 2}


@pytest.mark.parametrize("codec", [None, "topk:fraction=1"])
def test_clients_without_weight_are_ignored_even_if_they_hold_nan(codec):
    def run(comm):
        params, trainer = make(comm, "FederatedAveraging", codec=codec)
        for round_ in trainer.rounds([5, 7, 0][comm.rank], max_rounds=2):
            for indices in round_:
                if comm.rank == 1:
                    params["w"][:] = np.nan
                gradients, loss = problem.gradients_and_loss(params, indices)
                round_.add(gradients, loss, weight=0 if comm.rank == 1 else None)
            trainer.extra["history"].append(record(round_))
        return params, trainer.extra["history"]

    params, history = agreed(simulate(run, 3).values)
    assert [each["weights"] for each in history] == [{0: 5}] * 2
    assert_as_serial(params, history, "FederatedAveraging")


def test_a_total_weight_of_zero_raises_and_leaves_the_model():
    def run(comm):
        params, trainer = make(comm, "FederatedAveraging", fraction=0.5)
        with pytest.raises(ac.InvalidArgument, match="round 0 has a total weight of zero"):
            list(next(trainer.rounds(0, max_rounds=1)))
        assert params["w"].tobytes() == problem.make_params()["w"].tobytes()
        for round_ in trainer.rounds(4 * comm.rank, max_rounds=6):  # An empty sample is no error.
            for indices in round_:
                round_.add(*problem.gradients_and_loss(params, indices))
            trainer.extra["history"].append(record(round_))
        return params, trainer.extra["history"]

    _, history = agreed(simulate(run, 2).values)
    assert {(each["sampled"], each["skipped"]) for each in history} == {((0,), True), ((1,), False)}


def test_a_round_with_a_model_that_is_not_finite_is_skipped(caplog):
    def run(comm):
        params, trainer = make(comm, "LocalSGD", outer=DILOCO)
        for round_ in trainer.rounds(4, max_rounds=1):
            for _ in round_:
                round_.add({"w": None, "b": np.full(3, np.inf if comm.rank else 1)}, 0)
        return round_.skipped, params["b"].tolist()

    assert [*simulate(run, 2).values.values()] == [(True, problem.make_params()["b"].tolist())] * 2
    assert "round 0 is skipped, since a site's model is not finite" in caplog.text


def test_a_codec_sends_later_what_it_has_left_out():
    def run(comm):
        params = {"w": np.zeros(8)}
        options = {"batch_size": 1, "local_steps": 1, "codec": "topk:k=1"}
        trainer, moved = ac.LocalSGD(comm, params, ac.optim.SGD(lr=1), **options), []
        for round_ in trainer.rounds(1, max_rounds=24):
            for _ in round_:
                round_.add({"w": np.arange(1.0, 9) * (comm.rank + 1) * (round_.index == 0)}, 0)
            moved.append(np.count_nonzero(params["w"]))
        return moved[0], params["w"]

    for moved_at_first, weights in simulate(run, 3).values.values():
        assert moved_at_first <= 3
        np.testing.assert_allclose(weights, -2 * np.arange(1.0, 9))


@pytest.mark.parametrize(
    ("method", "inner"), [("LocalSGD", "plain"), ("FederatedAveraging", "adam")]
)
def test_a_checkpoint_holds_the_outer_momentum_and_the_round(tmp_path, method, inner):
    run = partial(train, method=method, inner=inner, outer=DILOCO, checkpoint_dir=tmp_path)
    simulate(partial(run, rounds=3), 3)
    computed = set()
    again = partial(run, rounds=5, hook=lambda comm, round_: computed.add(round_.index))
    params, history = agreed(simulate(again, 2).values)
    assert computed == {3, 4}
    assert [len(each["contributors"]) for each in history] == [3, 3, 3, 2, 2]
    assert_as_serial(params, history, method, inner=inner, outer=DILOCO)


def test_a_checkpoint_that_a_stuck_client_has_written_is_whole(tmp_path):
    run = partial(train, method="FederatedAveraging", deadline=1, checkpoint_dir=tmp_path)
    _, before = agreed(simulate(partial(run, rounds=3, hook=stuck(0, 1, 50)), 3).values)
    params, history = agreed(simulate(partial(run, rounds=4), 3).values)
    assert history[:3] == before
    assert [each["late"] for each in history] == [(), (0,), (0,), ()]
    assert_as_serial(params, history, "FederatedAveraging")


def test_a_checkpoint_of_another_kind_of_trainer_is_refused(tmp_path):
    def with_steps(comm):
        params, rule = problem.make_params(), ac.optim.SGD()
        trainer = ac.ArrayTrainer(comm, params, rule, global_batch=4, checkpoint_dir=tmp_path)
        for step in trainer.steps(4):
            for indices in step:
                step.add(*problem.gradients_and_loss(params, indices))

    simulate(with_steps, 1)
    with pytest.raises(ac.CheckpointError, match="takes steps, and this one takes rounds"):
        simulate(partial(train, method="LocalSGD", checkpoint_dir=tmp_path), 1)
    shutil.rmtree(tmp_path)
    simulate(partial(train, method="LocalSGD", checkpoint_dir=tmp_path), 1)
    with pytest.raises(ac.CheckpointError, match="outer rule SGD, and this one takes steps"):
        simulate(with_steps, 1)


def test_a_replacement_passes_through_the_loops_that_have_ended():
    async def run(comm):
        (params, trainer), own = make(comm, "LocalSGD", outer=DILOCO), SITES[comm.rank]
        for end in (2, 4, 9):
            async for round_ in trainer.rounds(len(own), max_rounds=end):
                async for indices in round_:
                    if (comm.rank, round_.index, comm.joined_late) == (0, 4, False):
                        inject(Kill(0))
                    sleep(0.02)
                    comm.tree["optimizer"].kill()
                    round_.add(*problem.gradients_and_loss(params, own[indices]))
                trainer.extra["history"].append(record(round_))
        return trainer.model_state(), trainer.extra["history"]

    params, history = agreed(simulate(run, 3).values)
    assert history[4]["lost"] == (0,)
    assert history[-1]["contributors"] == (0, 1, 2)
    assert_as_serial(params, history, "LocalSGD", outer=DILOCO)


def test_sites_may_differ_in_batch_size_but_not_in_the_plan():
    def run(comm):
        _, history = train(comm, "LocalSGD", rounds=1, batch_size=1 + comm.rank)
        assert history[0]["weights"] == {0: 3, 1: 6}
        with pytest.raises(ac.Mismatch, match=r"fraction=0\.5"):
            train(comm, "FederatedAveraging", fraction=0.5 if comm.rank else 1)

    simulate(run, 2)


def test_bad_input_and_misuse_are_named():
    def run(comm):
        refused = partial(pytest.raises, ac.InvalidArgument)
        for options, why in [
            ({"fraction": 1.5}, "fraction must be at most 1"),
            ({"deadline": 0}, "deadline must be a number, above 0"),
            ({"local_epochs": 0}, "local_epochs must be"),
            ({"batch_size": 0}, "batch_size must be"),
            ({"micro_batch": 2}, "FederatedAveraging has no option 'micro_batch'"),
            ({"checkpoint_every": 2}, "need a checkpoint_dir"),
        ]:
            with refused(match=why):
                make(comm, "FederatedAveraging", **options)
        rule, sizes = ac.optim.SGD(), {"batch_size": 1, "local_steps": 1}
        with refused(match="not the sites' own optimizer"):
            ac.LocalSGD(comm, problem.make_params(), rule, outer_optimizer=rule, **sizes)
        _, trainer = make(comm, "LocalSGD")
        with refused(match="drop_last leaves rank 0 no batch"):
            trainer.rounds(3, max_rounds=1, drop_last=True)
        rounds = trainer.rounds(8, max_rounds=2)
        round_, nothing = next(rounds), {"w": None, "b": None}
        with refused(match="once for each batch"):
            round_.add(nothing, 0)
        next(round_)
        with refused(match=r"got no round\.add"):
            next(round_)
        with refused(match="round 0 has not committed"):
            next(rounds)

    simulate(run, 1)


def test_the_example_learns_more_than_any_site_knows(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["federated.py", "--sites", "3", "--rounds", "12"])
    simulate(runpy.run_path(str(ROOT / "examples/federated.py"))["main"], 3)
    found = re.findall(r"test accuracy ([\d.]+)%, against ([\d.]+)%", capsys.readouterr().out)
    together, alone = np.array(found, float).T
    assert together.tolist() == [together[0]] * 3
    assert together[0] > 85 > 70 > alone.max()
