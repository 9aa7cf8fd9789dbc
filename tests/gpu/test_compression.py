"""Codecs on GPU ranks, beside a CPU rank."""

import itertools

import numpy as np

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import by_name
from actorcomm.compression.parse import FORMS, as_codec
from actorcomm.compression.powersgd import outer
from tests.arrays.awkward import assert_same_bits, awkward

ENCODERS = [
    *("fp16", "bf16", "topk", "topk:k=1", "topk:fraction=1", "threshold:value=1", "onebit"),
    *(f"quantize:bits={bits}" for bits in (2, 3, 8)),
    *(f"quantize:bits={bits},block=layer,stochastic=true" for bits in (1, 5, 8)),
]
CASES = [("float32", 1), ("float32", 1e-39), ("float64", 1), ("float16", 1), ("bfloat16", 1)]
SIZE = 50_000


def runs_every_encoder(comm):
    import cupy

    np.seterr(all="ignore")
    rng = np.random.default_rng(0)
    for name, real, size in itertools.product(ENCODERS, map(np.dtype, "fd"), (1, 512, 2003)):
        codec, values = as_codec(name), rng.normal(size=size).astype(real)
        here = codec.encode(values, 7)
        for part, expected in zip(codec.encode(cupy.asarray(values), 7), here, strict=True):
            assert (part.dtype, part.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(part.get(), expected, rtol=1e-6, err_msg=name)

        encoded, total = codec.encode(awkward(rng, (size,), real), 7), awkward(rng, (size,), real)
        codec._add(tuple(map(cupy.asarray, encoded)), on_gpu := cupy.asarray(total), 1)
        codec._add(encoded, total, 1)
        assert_same_bits(on_gpu.get(), total, name)
    for real, sign in itertools.product(map(np.dtype, "fd"), (0, 1, -1)):
        out, left, right = (awkward(rng, shape, real) for shape in [(7 * 300,), (3, 7), (3, 300)])
        outer(on_gpu := cupy.asarray(out), cupy.asarray(left), cupy.asarray(right), sign)
        outer(out, left, right, sign)
        assert_same_bits(on_gpu.get(), out, "outer")


def test_every_kernel_encodes_as_the_hosts_and_decodes_to_its_bits(jobs, gpus):
    assert jobs.start(runs_every_encoder, 1, restarts=0, environment=gpus(1)).results() == {0: None}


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
    for form, step in itertools.product(FORMS, range(2)):
        x = np.random.default_rng([comm.rank, step]).normal(size=(40, 50)).astype(np.float32)
        results[form, step] = reduce(place(x), codec=form, key=form)
    rows = place(gradient(comm.rank, 0, "float32", 1e-38))
    summed = comm.all_reduce_sparse(place(np.arange(20) * comm.rank % 7), rows, "mean").wait()
    results["indices"], results["rows"] = (each.get() if is_gpu else each for each in summed)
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
        assert results.keys() == on_host.keys()
        for case, result in results.items():
            assert_same_bits(result, on_host[case], case)
        assert 0 < crossed < SIZE // 10
    for name in ("float32", "float64"):
        for step, expected in enumerate(expected_means(name)):
            assert np.array_equal(on_host[name, 1, step], expected)
    assert np.count_nonzero(on_host["float32", 1e-39, 0]) >= 10
    assert np.isnan(on_host["overflow", 0]).all()
    assert on_host["overflow", 1].tolist() == [0, 0, 0]
    inputs = [np.random.default_rng([rank, 0]).normal(size=(40, 50)) for rank in range(3)]
    for form in ("fp16", "bf16", "quantize:bits=8"):
        np.testing.assert_allclose(on_host[form, 0], np.mean(inputs, axis=0), atol=0.02)
    assert on_host["indices"].tolist() == [*range(7)]
