import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actorcomm as ac
from actorcomm.cli.bench.codecs.cases import Bucket, group_for_the_hook
from actorcomm.testing import simulate

STEPS = 5


def noise(*seed, shape=(24, 3, 5)):
    return np.random.default_rng(seed).normal(size=shape)


def results(ranks, gradient, codec="powersgd:rank=2", steps=STEPS):
    def job(comm):
        calls = (gradient(comm.rank, step) for step in range(steps))
        return [comm.all_reduce(x, "mean", codec=codec, key="m").wait() for x in calls]

    return np.array(simulate(job, ranks).values[0])


def beside_torchs_hook(comm):
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hook

    state = hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    state.iter = 2
    hook.powerSGD_hook(state, Bucket(torch.from_numpy(noise(9)))).wait()
    state.error_dict[0].zero_()
    comm.all_reduce(noise(9), codec="powersgd:rank=2", key="m").wait()
    comm.all_reduce(noise(9), codec="topk:fraction=1", key="m").wait()
    [kept] = comm._tree.holdings.keys_of(comm._channel.group).export()
    state.q_memory_dict[0].copy_(torch.from_numpy(kept.start.T.copy()).view(-1))
    for step in range(STEPS):
        x = noise(comm.rank, step)
        ours = comm.all_reduce(x, "mean", codec="powersgd:rank=2", key="m").wait()
        hook.powerSGD_hook(state, Bucket(torch.from_numpy(x))).wait()
        assert_allclose(ours, x, atol=1e-9)


def with_gloo(comm):
    with group_for_the_hook(comm, os.path.abspath("store")):
        beside_torchs_hook(comm)


def test_it_equals_torchs_hook_from_the_same_start(jobs):
    assert len(jobs.run(with_gloo, 2)) == 2


def test_several_ranks_equal_one_with_their_mean():
    alone = results(1, lambda _, step: np.mean([noise(rank, step) for rank in range(3)], axis=0))
    assert_allclose(results(3, noise), alone, atol=1e-10)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("true_rank", [1, 2])
def test_a_matrix_of_low_rank_comes_back_exact_even_after_zeros(true_rank, scale):
    low = noise(0, shape=(24, true_rank)) @ noise(1, shape=(true_rank, 15))
    got = results(2, lambda _, step: (low * scale * (step % 2)).astype(np.float32))
    assert not got[0].any()
    assert_allclose(got / scale, [low * (step % 2) for step in range(STEPS)], atol=1e-4)


def test_without_feedback_the_warm_start_finds_the_truncated_svd():
    left, _, right = np.linalg.svd(noise(0, shape=(24, 15)), full_matrices=False)
    values = 0.6 ** np.arange(15)
    got = results(1, lambda *_: left * values @ right, "powersgd:rank=2,feedback=false", 30)
    assert_allclose(got[-1], (left * values)[:, :2] @ right[:2], atol=1e-9)


def test_a_ranks_residual_stays_small_though_the_ranks_disagree():
    """Subtracting the mean's factors, it would grow by the rank's bias in each step."""

    def job(comm):
        bias = noise(comm.rank, shape=(16, 16))
        for step in range(150):
            x = bias + noise(comm.rank, step, shape=(16, 16))
            comm.all_reduce(x, "mean", codec="powersgd:rank=2", key="m").wait()
        [kept] = comm._tree.holdings.keys_of(comm._channel.group).export()
        return np.sqrt(np.mean(kept.values**2))

    assert max(simulate(job, 3).values.values()) < 15


def resnet_18():
    """The shapes of its parameters for CIFAR-10."""
    shapes, before = [(64, 3, 3, 3), (64,), (64,)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        kernels = [(before, 3, 3), (width, 3, 3)] + [(before, 1, 1)] * (width != before)
        shapes += [shape for each in kernels for shape in ((width, *each), (width,), (width,))]
        before = width
    return [*shapes, (10, 512), (10,)]


def sends_a_resnet(comm):
    rng = np.random.default_rng(comm.rank)
    x, sent = [rng.random(shape, np.float32) for shape in resnet_18()], []
    for codec in (None, "powersgd:rank=1", "powersgd:rank=2", "powersgd:rank=4"):
        (call := comm.all_reduce(x, "mean", codec=codec, key=codec, algorithm="ring")).wait()
        sent.append(call.bytes_sent)
    return sent, [stats.ratio for stats in comm.stats().codecs.values()]


def test_the_papers_ratios_from_the_bytes_sent(jobs):
    for (dense, *sent), ratios in jobs.run(sends_a_resnet, 2, transport="tcp").values():
        assert dense == pytest.approx(4 * 11_173_962, abs=64)
        assert [round(dense / each) for each in sent] == [*map(round, ratios)] == [243, 136, 72]


def test_vectors_and_small_matrices_go_whole():
    x = [noise(0, shape=shape) for shape in [(9,), (4, 4), (1, 50)]]
    with ac.connect() as comm:
        np.testing.assert_equal(comm.all_reduce(x, codec="powersgd:rank=2").wait(), x)
