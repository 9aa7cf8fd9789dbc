"""Each sample counts once, from any kind of data set, in training and in evaluation."""

import os
import random

import psutil
import pytest
import torch
from torch import nn
from torch.utils import data

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from actorcomm.torch import Trainer
from tests.jobs import die, until

N = 26


class Shuffled(data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = data.get_worker_info()
        own = [*range(N)][slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        return iter(random.sample(own, len(own)))


class Counting(nn.Module):
    """With SGD, each weight becomes the number of times that its sample was used."""

    def __init__(self):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(N).double())

    def take(self, step):
        for numbers in step:
            step.backward(-self.counts[numbers].mean() * size_of(step))


def size_of(step):
    return N % 6 if step.ends_epoch else 6


def make(comm, **options):
    model = Counting()
    return model, Trainer(comm, model, ac.optim.SGD(1), global_batch=6, **options)


def count(numbers):
    return {"seen": torch.bincount(numbers, minlength=N), "more": (len(numbers), [numbers.sum()])}


def assert_counted_once(sums):
    assert sums["seen"].tolist() == [1] * N
    assert sums["more"] == (N, [sum(range(N))])


@pytest.mark.parametrize("dataset", [range(N), Shuffled()], ids=["indexed", "iterable"])
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_each_sample_counts_once_in_an_epoch_and_in_an_evaluation(dataset, micro_batch):
    def job(comm):
        def measure(numbers):
            assert not model.training
            assert not torch.is_grad_enabled()
            if comm.rank == 2 and model.counts.min() > 1.5:
                inject(Kill(2))
                sleep(1)
            return count(numbers)

        model, trainer = make(comm, micro_batch=micro_batch)
        for step in trainer.steps(dataset, epochs=2):
            if (step.index, comm.rank, comm.joined_late) == (1, 0, False):
                inject(Kill(0, during=2))
            model.take(step)
            if step.ends_epoch:
                assert_counted_once(trainer.evaluate(dataset, measure))
            assert model.training
            sleep(0.1)
        return model.counts.tolist(), comm.joined_late

    results = simulate(job, 3, restarts=1).values
    assert results[0] == (pytest.approx([2] * N), True)
    assert results[1] == (pytest.approx([2] * N), False)


@pytest.mark.parametrize(
    ("drop_last", "sizes", "length"),
    [(False, [6, 6, 1], 13), (True, [6, 6], 13), (False, [6, 6], 12), (True, [6], 11)],
)
def test_a_stream_knows_its_last_step(comm, drop_last, sizes, length):
    model, trainer = make(comm)
    seen = []
    for step in trainer.steps(dict.fromkeys(range(length)).keys(), epochs=2, drop_last=drop_last):
        model.take(step)
        seen.append((step.shares[0], step.ends_epoch))
    assert seen == [(size, at == len(sizes)) for at, size in enumerate(sizes, 1)] * 2


def test_ranks_whose_data_differs_in_length_raise():
    def job(comm):
        model, trainer = make(comm)
        for step in trainer.steps(iter(range(12 + comm.rank))):
            model.take(step)

    with pytest.raises(ac.Mismatch, match=r"6 samples, the last; an iterable"):
        simulate(job, 2)


class Traced:
    def __len__(self):
        return N

    def __getitem__(self, index):
        return index, os.getpid()


def with_workers(comm):
    model, trainer = make(comm, micro_batch=1)
    loaders = []
    for step in trainer.steps(Traced(), epochs=4, num_workers=1, collate_fn=lambda one: one[0]):
        for number, pid in step:
            if (step.index, comm.rank) == (7, 1):
                die()
            step.backward(-model.counts[number] * size_of(step))
            loaders.append((step.index, pid))
    for step in trainer.steps(Shuffled(), epochs=5, num_workers=2):
        model.take(step)
    assert_counted_once(trainer.evaluate(range(N), count, batch_size=4, num_workers=1))
    until(lambda: not psutil.Process().children(), "the workers to end")
    own = {index for index, pid in loaders if pid == os.getpid()}
    return model.counts.tolist(), own, len({pid for _, pid in loaders})


def test_each_epochs_workers_load_all_but_a_dead_ranks_share_and_end_with_the_loop(jobs):
    assert jobs.run(with_workers, 2, restarts=0) == {0: (pytest.approx([5] * N), {7}, 5)}


def test_a_replacement_gets_the_evaluations_that_it_has_missed():
    """Or it would stop early, or stall the others while it computes them again."""

    def job(comm):
        model, trainer = make(comm)
        calls = []

        def total(numbers):
            calls.append(len(numbers))
            return model.counts[numbers].sum()

        results = [trainer.evaluate(range(N), total)]
        for epoch in range(1, 5):
            for step in trainer.steps(range(N), epochs=epoch):
                if (step.index, comm.rank, comm.joined_late) == (11, 1, False):
                    inject(Kill(1))
                model.take(step)
                sleep(0.1)
            results.append(trainer.evaluate(range(N), total))
        return results, sum(calls)

    first, second = (simulate(job, 2).values[rank] for rank in (0, 1))
    assert first[0] == second[0] == pytest.approx([0, N, 2 * N, 3 * N, 4 * N])
    assert N / 2 < second[1] <= N  # about half of the last two


def test_a_function_of_several_parameters_gets_a_batchs_parts(comm):
    _, trainer = make(comm)
    halves = torch.ones(600, dtype=torch.bfloat16)
    pairs, named = data.TensorDataset(halves, halves), [{"b": 1, "a": 3}] * 4
    assert trainer.evaluate(pairs, lambda x, y: (x * y).sum(), batch_size=1) == 600
    assert trainer.evaluate(pairs, lambda batch: len(batch), batch_size=300) == 4
    assert trainer.evaluate(named, lambda a, b: (a - b).sum()) == 8


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda t: t.steps(data.DataLoader(range(N))), "pass the DataLoader's dataset"),
        (lambda t: t.steps(7), "must have a length and an index"),
        (lambda t: t.steps([]), "length must be"),
        (lambda t: next(t.steps(iter(()))), "too few samples"),
        (lambda t: t.steps(range(N), num_workers=-1), "num_workers must be"),
        (lambda t: t.evaluate(range(N), lambda numbers: numbers), "return sums"),
        (lambda t: t.evaluate(range(N), lambda numbers: None), "must be an array"),
        (lambda t: t.evaluate(iter(()), len), "nothing to evaluate"),
    ],
)
def test_bad_data_is_named(comm, call, text):
    with pytest.raises(ac.InvalidArgument, match=text):
        call(make(comm)[1])


def test_a_later_call_goes_on_with_an_open_stream(comm):
    model, trainer = make(comm)
    stream = iter(range(N))
    for max_steps in (1, 3, 5):
        for step in trainer.steps(stream, max_steps=max_steps):
            model.take(step)
    assert model.counts.tolist() == pytest.approx([1] * N)


def test_a_step_whose_loading_has_failed_says_so(comm):
    model, trainer = make(comm)
    steps = trainer.steps(range(N), collate_fn=lambda samples: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.take(next(steps))
    with pytest.raises(ac.InvalidArgument, match=r"ended in ZeroDivisionError.*Let it exit"):
        next(steps)
