"""`actorcomm bench scaling`, and the cost of statistics. No test asserts a speed."""

import json

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.cli.bench.scaling import command, measure, rank, report
from actorcomm.cli.bench.train import sleeper
from actorcomm.comm.channel import Channel
from benchmarks.overhead import interval_of_median
from benchmarks.overhead_rank import all_reduce_without_statistics
from tests.cli.plotted import texts_in


def test_sleeping_ranks_on_two_nodes_beside_one_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command.os, "sched_getaffinity", lambda pid: {0})
    plot = tmp_path / "plot.svg"
    command.scaling("2", "sleep", rounds=2, steps=2, sleep=0.01, nodes=2, as_json=True, plot=plot)
    figures = json.loads(capsys.readouterr().out)
    one, two = rows = [measure.Row(**row) for row in figures["rows"]]
    assert [(row.ranks, row.nodes, row.global_batch) for row in rows] == [(1, 1, 64), (2, 2, 128)]
    assert one.efficiency == 1
    assert two.efficiency == pytest.approx(two.samples_per_second / 2 / one.samples_per_second)
    assert two.step_seconds > 0.01
    assert 0 < two.communication_share < 1
    assert "With 2 ranks, they outnumber the cores (1)" in figures["caveat"]
    assert report.caveat_for(rows, cores=2) is None
    assert {"sleep", "scaling efficiency"} <= {*texts_in(plot)}
    report.print_table(rows, 0.01, 2)
    assert "2 ranks on 2 nodes" in capsys.readouterr().out


def test_a_torch_model_is_compared_with_one_process(monkeypatch):
    import torch

    from actorcomm.cli.bench.scaling import with_torch
    from actorcomm.cli.bench.train import workloads

    def make_workload(name):
        torch.manual_seed(0)
        return workloads.on_noise(workloads.GPT(4, 8, 2), 3)

    monkeypatch.setattr(with_torch, "make_workload", make_workload)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with ac.connect() as comm:
        training = with_torch.computing(comm, "mlp")
        assert measure.check_weights("mlp", [rank.check(training, 2, True)]) < 1e-4
        assert rank.take_turn(training, 2)["global_batch"] == 3
        with pytest.raises(ac.ActorcommError, match="differ from one process's"):
            measure.check_weights("mlp", [rank.check(training, 2, True)])  # They are not the first.


def test_the_audit_of_a_batch_that_does_not_divide_an_epoch(monkeypatch):
    monkeypatch.setattr(sleeper, "SAMPLES", 200)  # three batches, and 8 samples that are dropped
    with ac.connect() as comm:
        assert rank.check(rank.sleeping(comm, 0), 7, True)["error"] < 1e-5


def test_ranks_that_disagree_are_noticed():
    with pytest.raises(ac.ActorcommError, match="hold different weights"):
        measure.check_weights("mlp", [{"digest": "a", "error": 0}, {"digest": "b", "error": None}])


def test_the_sizes_of_the_jobs():
    defaults = [command.choose_counts(None, cores) for cores in (1, 6, 64)]
    assert defaults == [[1, 2], [1, 2, 4], [1, 2, 4, 8]]
    assert command.choose_counts("4, 3,4", 1) == [1, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"ranks": text}, "numbers from 1 to 128") for text in ("0", "", "1,,2", "two", "129")),
        ({"workloads": "resnet"}, "one of sleep, mlp, gpt"),
        ({"ranks": "1,2", "nodes": 3}, "3 nodes need at least 3 ranks"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ac.InvalidArgument, match=message):
        command.scaling(**options)


def test_the_copy_of_all_reduce_sums_and_counts_nothing(monkeypatch):
    with ac.connect() as comm:
        for _ in range(3):
            comm.all_reduce(np.ones(2)).wait()
        monkeypatch.setattr(Channel, "all_reduce", all_reduce_without_statistics())
        assert comm.all_reduce(np.arange(2.0)).wait().tolist() == [0, 1]
        assert comm.stats().operations["all_reduce"].count == 3


def test_the_interval_of_a_median_is_that_of_the_sign_tests_tables():
    assert [interval_of_median(range(1, count + 1)) for count in (6, 100)] == [[1, 6], [40, 61]]
