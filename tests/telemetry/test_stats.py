"""`comm.stats()` and `trainer.stats()`, against clocks and counters that are not ours."""

import itertools
import json
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.telemetry.meter import Meter
from tests.jobs import await_mark, die, mark
from tests.namespaces import Traffic

ODD = 'a "b"\n[red]<b>\x1b[2J'


def of_every_call(comm):
    x, right = np.ones(1000, np.float32), comm.members[comm.index - 1]
    comm.barrier().wait()
    before_reset = time.monotonic()
    comm.stats(reset=True)
    began = time.monotonic()
    calls = [comm.all_reduce(x) for _ in range(20)] + [comm.all_reduce(np.ones(1 << 20))]
    calls += [comm.all_reduce(x, algorithm="ring"), comm.all_reduce(x, codec="fp16", key=ODD)]
    sent = sum((call.wait(), call.bytes_sent)[1] for call in calls)
    for _ in range(3):
        comm.broadcast(x, 0).wait()
    with comm.group(comm.members) as group:
        group.all_gather(x).wait()
    comm.send(x, right).wait()
    comm.recv().wait()
    for lower in range(comm.rank):  # A rank that is held up must still have to wait.
        await_mark(f"waits-{lower}")
        time.sleep(0.2)
    mark(f"waits-{comm.rank}")
    comm.barrier().wait()
    inner, resident = time.monotonic() - began, [psutil.Process().memory_info().rss]
    own, outer = comm.stats(), time.monotonic() - before_reset
    resident.append(psutil.Process().memory_info().rss)
    counts = {name: each.count for name, each in own.operations.items()}
    assert counts == {
        **{"all_reduce": 23, "broadcast": 3, "all_gather": 1},
        **{"send": 1, "recv": 1, "barrier": 1},
    }
    assert own.operations["all_reduce"].bytes == sent
    assert own.operations["send"].bytes == 4000 <= own.operations["recv"].bytes < 4100
    assert own.operations["barrier"].bandwidth is None
    assert own.algorithms["ring"].count == 1
    assert own.codecs["fp16"].ratio == pytest.approx(2, rel=0.02)
    figures = own.ranks[comm.rank]
    assert inner <= figures.seconds <= outer
    assert 0.1 * (2 - comm.rank) <= figures.communication_seconds <= outer - 0.2 * comm.rank
    assert 0.8 * min(resident) < figures.memory["resident"] < 1.2 * max(resident)
    assert figures.gpu is None
    assert figures.training is None

    whole = comm.gather_stats().wait()
    assert comm.stats(reset=True).operations["gather_stats"].count == 1
    assert comm.stats().operations == {}
    assert comm.stats().codecs == {}
    return own, whole


def test_calls_are_counted_and_ranks_add_up(jobs):
    results = jobs.run(of_every_call, 3)
    owns, (whole, *others) = zip(*results.values(), strict=True)
    assert others == [whole, whole]
    added = owns[2] + owns[0] + owns[1]
    assert added.operations == whole.operations
    assert added.operations["all_reduce"].count == 69
    assert added.links[0, 1].bytes_sent == added.links[1, 0].bytes_received > 0
    assert added.links[0, 1].medium == "shm"
    with pytest.raises(ac.InvalidArgument, match="both have the figures of rank 0"):
        added + owns[0]

    plain = json.loads(text := whole.to_json())
    assert ac.Stats.from_dict(plain) == whole
    assert "null" not in text
    assert "gpu" not in plain["ranks"]["0"]
    assert plain["codecs"]["fp16"]["ratio"] == pytest.approx(2, rel=0.02)
    assert re.search(r"\nall_reduce +69 ", str(whole))
    with pytest.raises(ac.InvalidArgument, match="not what"):
        ac.Stats.from_dict({"version": 1, "ranks": {"0": {}}})


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return set().union(*(leaves(each, (*path, key)) for key, each in items))


def test_statistics_of_version_1_open_whole_and_newer_ones_are_refused():
    stored = json.loads(Path(__file__).with_name("version-1.json").read_text())
    stats = ac.Stats.from_dict(stored)
    assert stats.ranks[1].recoveries[0].lost == {2: "was killed by SIGKILL"}
    assert leaves(stored) - leaves(stats.to_dict()) <= {(("version",), 1)}
    with pytest.raises(ac.InvalidArgument, match=r"format version 99, .* upgrade actorcomm"):
        ac.Stats.from_dict(stored | {"version": 99})
    with pytest.raises(ac.InvalidArgument, match=r"not what .*`version`"):
        ac.Stats.from_dict({"ranks": stored["ranks"]})


def between_marks(comm):
    x = np.ones(1 << 20, np.float32)
    comm.all_reduce(x).wait()
    mark(f"ready-{comm.rank}")
    await_mark("go")
    comm.stats(reset=True)
    for _ in range(5):
        comm.all_reduce(x).wait()
        comm.broadcast(x, 0).wait()
        comm.send(x, 2).wait() if comm.rank == 1 else comm.rank == 2 and comm.recv(1).wait()
    stats = comm.stats()
    mark(f"done-{comm.rank}")
    await_mark("end")
    return stats


def first_crossings(host, hosts):
    """The interface's counts, less the kernel's repeats, which no program sees."""
    sent, received = host.traffic()
    others = [other for other in hosts if other is not host]
    return Traffic(
        sent - sum(host.resent(other) for other in others),
        received - sum(other.resent(host) for other in others),
    )


def test_bytes_agree_with_the_network_interface(jobs, network):
    hosts = network(3)
    job = jobs.start(between_marks, [1, 1, 1], hosts=hosts)
    readings = []
    for name, answer in ("ready", "go"), ("done", "end"):
        for rank in range(3):
            await_mark(job.folder / f"{name}-{rank}")
        readings.append([first_crossings(host, hosts) for host in hosts])
        (job.folder / answer).touch()
    for (rank, stats), before, after in zip(job.results().items(), *readings, strict=True):
        links = stats.ranks[rank].links.values()
        sent, received = after.sent - before.sent, after.received - before.received
        assert sum(link.bytes_sent for link in links) == pytest.approx(sent, rel=0.03)
        assert sum(link.bytes_received for link in links) == pytest.approx(received, rel=0.03)
        payload = sum(each.bytes for name, each in stats.operations.items() if name != "recv")
        assert payload == pytest.approx(sent, rel=0.03)
        assert {link.medium for link in links} == {"tcp"}


class Timer:
    """Sleeps, and notes how long that really took."""

    def __init__(self):
        self.seconds, self.woke_at = {}, None

    def sleep(self, part, seconds):
        began = time.monotonic()
        time.sleep(seconds)
        self.woke_at = time.monotonic()
        self.seconds[part] = self.seconds.get(part, 0) + self.woke_at - began


def with_known_parts(comm):
    import torch

    from actorcomm.torch import Trainer

    timer, ends = Timer(), []

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            timer.sleep("forward", 0.02)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            timer.sleep("backward", 0.04 + 0.05 * comm.rank)
            return gradient

    class SlowSGD(torch.optim.SGD):
        def step(self):
            timer.sleep("update", 0.03)
            super().step()

    def collate(samples):
        timer.sleep("data", 0.03)
        return torch.stack(samples)

    model = torch.nn.Linear(100, 10)
    trainer = Trainer(comm, model, SlowSGD(model.parameters(), 0.1, 0.9), global_batch=8)
    for step in trainer.steps(torch.ones(8, 100), max_steps=12, collate_fn=collate):
        for x in step:
            step.backward(Slow.apply(model(x)).mean(), weight=5 * len(x))
        ends.append((timer.woke_at, time.monotonic()))  # The step has ended between the two.
        if step.index == 1:
            assert trainer.stats(reset=True).training.steps == 2
            timer.seconds = {}
        if step.index < 11:
            timer.sleep("other", 0.02)
        else:
            return trainer.gather_stats(), ends[1:], timer.seconds
    return None


def test_the_parts_of_a_step_are_those_planted_and_add_up(jobs):
    results = jobs.run(with_known_parts, 2)
    for rank, (stats, ends, planted) in results.items():
        own = stats.ranks[rank]
        training = own.training
        assert (training.steps, training.samples, training.own_samples) == (10, 80, 40)
        assert (training.tokens, training.last_share) == (400, 4)
        wall = ends[-1][1] - ends[0][0]
        assert ends[-1][0] - ends[0][1] <= training.seconds <= wall
        shortest = min(b[0] - a[1] for a, b in itertools.pairwise(ends))
        longest = max(b[1] - a[0] for a, b in itertools.pairwise(ends))
        assert 8 / longest <= training.samples_per_second.average <= 8 / shortest
        assert training.tokens_per_second.peak == pytest.approx(
            5 * training.samples_per_second.peak
        )
        slack = wall - sum(planted.values())
        for part, seconds in planted.items():
            assert seconds <= training.parts[part] <= seconds + slack
        assert own.memory["parameters"] == own.memory["optimizer"] == 4 * 1010
        assert own.memory["gradients"] == 2 * 4 * 1010
    assert stats.ranks[0].training.parts["communication"] > 0.3


def through_a_death(comm):
    params = {"w": np.zeros(1000)}
    options = {"global_batch": 6, "zero_stage": 1, "checkpoint_dir": "saves", "checkpoint_every": 5}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.Adam(lr=0.1), **options)
    for step in trainer.steps(6, epochs=10**6):
        for _ in step:
            time.sleep(0.02)
            if (step.index, comm.rank, comm.joined_late) == (10, 1, False):
                die()
            step.add({"w": np.ones(1000)}, 1.0)
        if step.index == 3 and comm.rank == 0:
            comm.tree["optimizer"].kill()
        stats = trainer.gather_stats()
        saved = stats.ranks[0].checkpoint  # The disk may be slower than the replacement.
        is_whole = step.index > 10 and len(stats.ranks) == 3 and stats.ranks[1].training
        if is_whole and saved and saved.step:
            return stats
    return None


def test_a_death_is_counted_with_its_cost(jobs):
    stats = jobs.run(through_a_death, 3)[0]
    assert (stats.failures, stats.replacements) == (1, 1)
    loss, arrival = stats.recoveries
    assert (loss.lost, arrival.joined) == ({1: "was killed by SIGKILL"}, (1,))
    own = stats.ranks[0]
    # Under ZeRO, the survivors compute that step again.
    assert own.lost_seconds >= sum(each.seconds for each in own.recoveries) + 0.02
    assert own.goodput == 1 - own.lost_seconds / own.seconds
    assert [each.actor_restarts for each in stats.ranks.values()] == [1, 0, 0]
    assert own.checkpoint.step >= 1
    assert own.training.tokens is None
    assert "forward" not in own.training.parts
    assert own.memory["optimizer"] == pytest.approx(2 * 8000 * 2 / 3, rel=0.01)
    assert "rank 1 was killed by SIGKILL" in str(stats)


def test_history_is_bounded_and_gives_the_trend():
    def train(comm):
        trainer = ac.ArrayTrainer(comm, {"w": np.zeros(2)}, ac.optim.SGD(lr=0.1), global_batch=4)
        trends = {}
        for step in trainer.steps(4, epochs=1020):
            for _ in step:
                ac.testing.sleep(2.0 if 20 <= step.index < 30 else 1.0)
                step.add({"w": np.ones(2)}, 1.0)
            if step.index in (10, 19, 29, 39):
                trends[step.index] = trainer.stats().diagnose().trend
        return trends, trainer.stats()

    trends, stats = ac.testing.simulate(train, 1).values[0]
    assert trends == {10: None, 19: "stable", 29: "degrading", 39: "improving"}
    assert len(stats.training.history) == 1000
    assert stats.training.samples_per_second.current == pytest.approx(4, rel=0.01)


def taking_turns(comm):
    first, second = (
        ac.ArrayTrainer(comm, {"w": np.zeros(2)}, ac.optim.SGD(lr=0.1), global_batch=4)
        for _ in range(2)
    )
    for steps in zip(first.steps(4, epochs=5), second.steps(4, epochs=5), strict=False):
        for seconds, step in enumerate(steps, 1):
            for _ in step:
                ac.testing.sleep(seconds)
                step.add({"w": np.ones(2)}, 1.0)
    return first.stats()


def test_another_trainers_work_is_no_idle_time():
    stats = ac.testing.simulate(taking_turns, 1).values[0]
    parts = stats.training.parts
    assert (parts["compute"], parts["other trainers"]) == pytest.approx((5, 8), rel=0.01)
    assert stats.diagnose().bottlenecks == ()


def of_a_site(comm):
    params = {"w": np.zeros(2)}
    sites = ac.LocalSGD(comm, params, ac.optim.SGD(lr=0.1), batch_size=4, local_steps=3)
    for round_ in sites.rounds(12, max_rounds=2):
        for _ in round_:
            ac.testing.sleep(1 + comm.rank)
            round_.add({"w": np.ones(2)}, 1.0)
    return sites.gather_stats()


def test_a_round_counts_as_a_step():
    stats = ac.testing.simulate(of_a_site, 2).values[0]
    parts = stats.ranks[0].training.parts
    assert (stats.training.steps, stats.training.samples) == (2, 24)
    assert (parts["compute"], parts["communication"]) == pytest.approx((6, 6), rel=0.01)
    assert [(each.kind, each.ranks) for each in stats.diagnose().bottlenecks] == [
        ("straggler", (1,))
    ]


def on_a_gpu(comm):
    import cupy

    assert comm.device == f"cuda:{comm.rank}"
    comm.all_reduce(cupy.ones(4)).wait()
    os.environ["PYNVML_DOUBLE_LACKS"] = "utilisation" if comm.rank else ""
    bus_id = cupy.cuda.runtime.deviceGetPCIBusId(cupy.cuda.Device().id)
    return bus_id, comm.stats().ranks[comm.rank]


def test_each_rank_reads_its_own_gpu_and_leaves_out_what_nvml_lacks(jobs, doubled):
    results = jobs.run(on_a_gpu, 2, environment=doubled(2))
    for bus_id, own in results.values():
        assert own.gpu.bus_id == bus_id
        assert own.gpu.memory_used == own.memory["gpu"] > 0
        assert own.gpu.temperature == 61
    assert [own.gpu.utilisation for _, own in results.values()] == [0.42, None]


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_first_small_call_waits_for_the_others_start_and_is_not_timed(is_handed_over):
    clock = [0.0]
    meter = Meter(lambda: clock[0])
    count = meter.direct_counter("all_reduce(x)", "shm", 8, None)
    if is_handed_over:
        with meter.blocking():
            clock[0] = 30.0
            meter.count("all_reduce(x)", "shm", 8, 30.0)
    else:
        clock[0] = 30.0
        count(0.0)
    clock[0] = 33.0
    count(32.0)
    assert (meter.seconds_at(33.0), meter.exposed_at(33.0), meter.collective_seconds()) == (3, 1, 1)
