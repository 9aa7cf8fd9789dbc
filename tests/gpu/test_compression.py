"""Codecs on GPU ranks, beside a CPU rank."""

import itertools

import numpy as np

import actorcomm as ac
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import by_name
from actorcomm.compression import TopK
from tests.arrays.awkward import assert_same_bits, awkward

CODECS = [getattr(ac.compression, name) for name in ac.compression.__all__]
MORE_SETTINGS = {"TopK": [{"k": 1}, {"fraction": 0.9}, {"fraction": 1}]}
CASES = [("float32", 1), ("float32", 1e-39), ("float64", 1), ("float16", 1), ("bfloat16", 1)]
SIZE = 50_000


def runs_every_codec(comm):
    import cupy

    np.seterr(all="ignore")
    rng, checked = np.random.default_rng(0), set()
    for kind, real, size in itertools.product(CODECS, map(np.dtype, "fd"), (0, 1, 2000)):
        for settings in [{}, *MORE_SETTINGS.get(kind.__name__, [])]:
            codec, values = kind(**settings), rng.normal(size=size).astype(real)
            left, sent = cupy.asarray(values), np.zeros_like(values)
            codec.add(sent, tuple(part.get() for part in codec.take(left)))
            np.testing.assert_allclose(sent + left.get(), values, atol=1e-6)

            encoded, total = codec.take(awkward(rng, (size,), real)), awkward(rng, (size,), real)
            codec.add(on_gpu := cupy.asarray(total), tuple(map(cupy.asarray, encoded)))
            codec.add(total, encoded)
            assert_same_bits(on_gpu.get(), total, codec)
            checked.add(kind.__name__)
    for bad in (np.nan, -np.nan, -np.inf):
        indices, _ = TopK(k=2).take(cupy.asarray([1e300, 0, bad, -2e300, 1]))
        assert indices.get().tolist() == [2, 3]
    return checked


def test_every_codec_runs_on_the_gpu_and_decodes_to_the_hosts_bits(jobs, gpus):
    results = jobs.start(runs_every_codec, 1, restarts=0, environment=gpus(1)).results()
    assert results == {0: set(ac.compression.__all__)}


def gradient(rank, step, name, scale):
    rng = np.random.default_rng([rank, step])
    return (rng.normal(size=(20, 5)) * scale).astype(by_name(name))


def reduces(comm):
    import cupy

    is_gpu, results = comm.device != "cpu", {}
    place = cupy.asarray if is_gpu else np.asarray

    def reduce(x, **options):
        result = comm.all_reduce(x, op="mean", **options).wait()
        assert type(result) is type(x)
        return result.get() if is_gpu else result

    for (name, scale), step in itertools.product(CASES, range(3)):
        x = place(gradient(comm.rank, step, name, scale)).T
        results[name, scale, step] = reduce(x, codec="topk:k=30", key=f"{name} {scale}")
    overflowing = place(np.float32([1, 2, np.inf if comm.rank == 1 else 3]))
    for step, x in enumerate([overflowing, place(np.zeros(3, np.float32))]):
        results["overflow", step] = reduce(x, codec="topk:k=1", key="overflow")

    x = place(np.random.default_rng(comm.rank).normal(size=SIZE))
    crossed = bytes_crossed() if is_gpu else 0
    for _ in range(2):
        reduce(x, codec="topk:k=10", key="large")
    return results, bytes_crossed() - crossed if is_gpu else 0


def bytes_crossed():
    return this_rank.gpu.to_host.bytes + this_rank.gpu.to_device.bytes


def expected_means(name):
    owed = np.zeros((3, 100), name)
    for step in range(3):
        owed += [gradient(rank, step, name, 1).T.ravel() for rank in range(3)]
        sent = owed * (np.abs(owed) >= np.sort(np.abs(owed))[:, [-30]])
        owed -= sent
        yield ((sent[0] + sent[1] + sent[2]) / 3).reshape(5, 20)


def test_a_mixed_job_ends_with_the_same_bytes_and_only_encodings_cross_the_bus(jobs, gpus):
    job = jobs.start(reduces, 3, restarts=0, flags=["--devices", "0,1,cpu"], environment=gpus(2))
    ranks = job.results()
    on_host, _ = ranks[2]
    for results, crossed in (ranks[0], ranks[1]):
        for case, result in results.items():
            assert_same_bits(result, on_host[case], case)
        assert 0 < crossed < SIZE // 10
    for name in ("float32", "float64"):
        for step, expected in enumerate(expected_means(name)):
            assert np.array_equal(on_host[name, 1, step], expected)
    assert np.count_nonzero(on_host["float32", 1e-39, 0]) >= 10
    assert on_host["overflow", 0].tolist() == [0, 0, np.inf]
    assert on_host["overflow", 1].tolist() == [0, 0, 0]
