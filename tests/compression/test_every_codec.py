"""What holds for each codec, on simulated ranks with slow links."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actorcomm as ac
from actorcomm.compression import attempt, pipeline
from actorcomm.testing import Kill, Link, Network, inject, simulate, sleep
from tests.compression import references

CODECS = [
    *("fp16", "bf16", "topk:fraction=0.1", "randomk:fraction=0.2", "threshold:value=1"),
    *("quantize:bits=8", "quantize:bits=3,block=layer,stochastic=true", "onebit"),
    *("powersgd:rank=2", "onebit:warmup=2", "adaptive:ratio=8", "adaptive:error=0.1"),
]
SHAPES = {"w": (30, 7, 10), "b": (30,), "v": (64, 33)}
SLOW = Network(between=Link(1e-4, 1e5))
each_codec = pytest.mark.parametrize("codec", CODECS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that small tensors take several pieces and buckets."""
    monkeypatch.setattr(attempt, "PIECE_VALUES", 2048)
    monkeypatch.setattr(pipeline, "PIECE_VALUES", 2048)
    monkeypatch.setattr(pipeline, "VALUES_PER_SECOND_OF_LATENCY", 0)


def run(job, ranks, **options):
    return simulate(job, [1] * ranks, network=SLOW, **options).values


def gradients(rank, step):
    rng = np.random.default_rng([rank, step])
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


def flat(tensors):
    return np.concatenate([tensors[name].ravel() for name in SHAPES])


def owed(comm, key="g"):
    """The sum of the members' residuals, by sending all of them."""
    zeros = {name: np.zeros(shape) for name, shape in SHAPES.items()}
    return flat(comm.all_reduce(zeros, codec="topk:fraction=1", key=key).wait())


def the_same(results):
    assert len({np.asarray(each).tobytes() for each in results.values()}) == 1
    return next(iter(results.values()))


@each_codec
@pytest.mark.parametrize(("ranks", "op"), [(1, "sum"), (2, "sum"), (3, "mean"), (5, "mean")])
def test_what_was_sent_and_the_residuals_add_up_to_the_gradients(codec, ranks, op):
    def job(comm):
        calls = [
            comm.all_reduce(gradients(comm.rank, n), op, codec=codec, key="g") for n in range(4)
        ]
        return [sum(flat(call.wait()) for call in calls), owed(comm)]

    sent, left = the_same(run(job, ranks))
    given = sum(flat(gradients(rank, step)) for rank in range(ranks) for step in range(4))
    assert_allclose(sent * (ranks if op == "mean" else 1) + left, given, atol=1e-11)
    assert np.linalg.norm(left) < np.linalg.norm(given)
    assert left.any() == (ranks > 1 or not codec.startswith("adaptive"))


ORACLES = {
    "fp16": references.halved("fp16"),
    "bf16": references.halved("bf16"),
    "onebit": lambda values: references.quantized(values, 1),
    "quantize:bits=2": lambda values: references.quantized(values, 2),
    "quantize:bits=8": lambda values: references.quantized(values, 8),
    "topk:k=40": lambda values: references.largest(values, 40),
    "threshold:value=1.5": lambda values: values * (np.abs(values) >= 1.5),
}


@pytest.mark.parametrize("codec", ORACLES)
def test_each_step_equals_its_formula_through_a_death(codec):
    given = np.random.default_rng(0).normal(size=(6, 4, 1500))

    def job(comm):
        means = []
        for step, rows in enumerate(given):
            if (step, comm.rank) == (3, 0):
                inject(Kill(0))
                sleep(1)
            means.append(comm.all_reduce(rows[comm.rank], "mean", codec=codec, key="g").wait())
        return means

    left = np.zeros((4, 1500))
    for step, got in enumerate(the_same(run(job, 4, on_failure="shrink"))):
        left += given[step]
        alive = left[step >= 3 :]
        if codec.startswith("t"):
            expected = references.gathered(alive, ORACLES[codec]) / len(alive)
        else:
            expected = references.shared_out(alive, ORACLES[codec], len(alive))
        assert_allclose(got, expected, atol=1e-9)


@each_codec
@pytest.mark.parametrize("seed", range(3))
def test_a_death_inside_a_call_changes_neither_out_nor_a_residual(codec, seed):
    def job(comm):
        keys = comm._tree.holdings.keys_of(comm._channel.group)
        comm.all_reduce(gradients(comm.rank, 0), codec=codec, key="g").wait()
        if comm.rank == seed:
            inject(Kill(seed, during=3))
        for step in range(1, 9):
            before, x = copy.deepcopy(keys.export()), gradients(comm.rank, step)
            try:
                comm.all_reduce(x, codec=codec, key="g", out=x).wait()
            except ac.MembershipChanged:
                break
        np.testing.assert_equal((x, keys.export()), (gradients(comm.rank, step), before))
        comm.sync().wait()
        return flat(comm.all_reduce(x, codec=codec, key="g").wait())

    results = run(job, 3, seed=seed)
    assert len(results) == 2
    the_same(results)


@each_codec
def test_a_replacement_falls_into_step(codec):
    """With other places or another warm start than its peers', the sums would not add up."""

    def job(comm):
        state = {"step": 0}
        while (state := comm.sync(state).wait())["step"] < 3 or comm.size < 3:
            if (state["step"], comm.rank, comm.joined_late) == (2, 0, False):
                inject(Kill(0))
            sleep(0.05)
            try:
                comm.all_reduce(gradients(comm.rank, 0), codec=codec, key="g").wait()
            except ac.MembershipChanged:
                continue
            state = {"step": state["step"] + 1}
        owed(comm)
        sent = comm.all_reduce(gradients(comm.rank, 1), codec=codec, key="g").wait()
        return flat(sent) + owed(comm)

    results = run(job, 3)
    assert len(results) == 3
    assert_allclose(the_same(results), sum(flat(gradients(r, 1)) for r in range(3)), atol=1e-11)


@each_codec
def test_neither_a_compressors_crash_nor_a_checkpoint_changes_a_bit(codec, tmp_path):
    def job(comm, steps, kills=False, saves=False):
        results = []
        for step in steps:
            call = comm.all_reduce(gradients(comm.rank, step), "mean", codec=codec, key="g")
            for _ in range(3 * kills):
                comm.tree["compressor"].kill()
                sleep(0.02)
            results.append(flat(call.wait()))
        if saves:
            comm.checkpoint(tmp_path).wait()
        [stats] = comm.stats().codecs.values()
        assert stats.calls == steps.stop
        return results

    calm = the_same(run(lambda comm: job(comm, range(4)), 2))
    first = the_same(run(lambda comm: job(comm, range(1), True, True), 2))
    rest = the_same(run(lambda comm: job(comm, range(1, 4), True), 2, restore=tmp_path))
    assert np.array_equal(first + rest, calm)


@each_codec
def test_an_overflow_on_one_rank_is_seen_by_all_and_then_forgotten(codec):
    def job(comm, overflows):
        results = [comm.all_reduce(gradients(comm.rank, 0), codec=codec, key="g").wait()]
        for name, at, bad in overflows:
            x = gradients(comm.rank, 1)
            x[name].flat[at] = bad if comm.rank == 1 else 0
            seen = comm.all_reduce(x, codec=codec, key="g").wait()
            assert not np.isfinite(seen[name].flat[at])
        return flat(results[0]) + owed(comm)

    overflows = [("w", 5, np.inf), ("w", 2099, np.nan), ("b", 0, -np.inf), ("v", 999, np.nan)]
    got = the_same(run(lambda comm: job(comm, overflows), 3))
    assert_allclose(got, sum(flat(gradients(rank, 0)) for rank in range(3)), atol=1e-11)


@pytest.mark.parametrize("codec", ["topk:k=1", "bf16", "quantize", "powersgd"])
def test_a_sum_that_overflows_its_type_leaves_no_residual(codec):
    def job(comm):
        for dtype, large in ((np.float32, 3e38), (np.float16, 6e4)):
            x, key = np.array([1, large, 0.1], dtype), str(large)
            assert not np.isfinite(comm.all_reduce(x, codec=codec, key=key).wait()).all()
            assert not comm.all_reduce(x * 0, codec="topk:k=3", key=key).wait().any()

    assert len(run(job, 2)) == 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_residuals_that_overflow_by_themselves_do_not_do_so_for_ever(dtype):
    def job(comm):
        x = (np.finfo(dtype).max * np.array([0, 0, 0.8])).astype(dtype)
        x[comm.rank] = 0.9 * np.finfo(dtype).max
        calls = [comm.all_reduce(each, codec="topk:k=1", key=0) for each in (x, x * 0, x * 0)]
        return [np.isfinite(call.wait()).all() for call in calls]

    assert run(job, 2)[0] == [True, False, True]


def test_a_weighted_mean_owes_in_the_units_of_a_plain_one():
    def job(comm):
        x, options = np.array([4.0, 1]), {"codec": "topk:k=1", "key": 0}
        comm.all_reduce(x, "mean", **options).wait()
        return comm.all_reduce(x * 0, "mean", weight=1 + comm.rank, **options).wait()

    assert the_same(run(job, 4)).tolist() == [0, 1]


def test_a_16_bit_tensor_that_goes_whole_takes_16_bits():
    def job(comm):
        x = np.arange(60_000, 55_000, -1).astype(np.float16)
        (call := comm.all_reduce(x, "mean", codec="powersgd", key=0)).wait()
        assert np.array_equal(call.wait(), x)
        return call.bytes_sent

    assert the_same(run(job, 2)) == 10_000


@each_codec
def test_zero_constant_empty_and_single_tensors_of_every_float(codec):
    def job(comm):
        assert comm.all_reduce([], codec=codec).wait() == []
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            x = [np.full(shape, 3, dtype) for shape in [(), (0,), (3, 0, 5), (1,)]]
            x.append(np.zeros((40, 40), dtype))
            for _ in range(2):
                got = comm.all_reduce(x, "mean", codec=codec, key=dtype).wait()
                assert [(each.dtype, each.shape) for each in got] == [(e.dtype, e.shape) for e in x]
                for result, given in zip(got, x, strict=True):
                    assert_allclose(result.astype(float), given.astype(float), rtol=1e-6)
        constant = np.full((40, 40), -2.0)[::-1].T
        sent = sum(comm.all_reduce(constant, codec=codec, key=0).wait() for _ in range(3))
        return sent + comm.all_reduce(constant * 0, codec="topk:fraction=1", key=0).wait()

    import ml_dtypes  # noqa: F401  It gives numpy the name.

    assert_allclose(the_same(run(job, 3)), -18)


@pytest.mark.parametrize("codec", ["randomk:fraction=0.25", "quantize:bits=2,stochastic=true"])
def test_without_feedback_a_random_codec_has_no_bias(codec):
    x = np.random.default_rng(0).normal(size=(2, 300))

    def job(comm):
        return np.mean([comm.all_reduce(x[comm.rank], codec=codec).wait() for _ in range(200)], 0)

    error = the_same(run(job, 2)) - x.sum(axis=0)
    assert np.linalg.norm(error) < 0.17 * np.linalg.norm(x.sum(axis=0))


def test_feedback_can_be_turned_off_and_a_warm_up_is_exact():
    x = np.array([1, -9, 3, 0.5])
    with ac.connect() as comm:

        def calls(codec):
            return [comm.all_reduce(x, codec=codec, key=codec).wait().tolist() for _ in range(4)]

        assert calls("topk:k=2,feedback=false") == [[0, -9, 3, 0]] * 4
        assert calls("topk:k=1,warmup=2") == [x.tolist()] * 2 + [[0, -9, 0, 0]] * 2


@pytest.mark.parametrize(
    ("codec", "bits"), [("quantize", 8), ("quantize:bits=4", 4), ("onebit", 1)]
)
def test_quantized_traffic_is_a_rings_whatever_the_number_of_ranks(monkeypatch, codec, bits):
    monkeypatch.undo()
    size = 1 << 17
    encoded = size * bits / 8 + size / 256 * 4

    def job(comm):
        x = np.random.default_rng(comm.rank).normal(size=size).astype(np.float32)
        (call := comm.all_reduce(x, codec=codec, algorithm="ring")).wait()
        [stats] = comm.stats().codecs.values()
        assert stats.ratio == pytest.approx(x.nbytes / encoded, rel=0.01)
        return call.bytes_sent

    for ranks in (2, 4, 16):
        for sent in run(job, ranks).values():
            assert sent == pytest.approx(2 * encoded * (ranks - 1) / ranks, rel=0.01)


def test_statistics_are_measured():
    x = np.random.default_rng(0).normal(size=(2, 10_000)).astype(np.float32)
    with ac.connect() as comm:
        assert comm.stats().codecs == {}
        lost = [each - comm.all_reduce(each, codec="topk").wait() for each in x]
        comm.all_reduce(x[0] * np.nan, codec="topk").wait()
        comm.all_reduce(x[0] * 0, codec="threshold").wait()
        stats, idle = comm.stats().codecs.values()
    assert (stats.calls, stats.bytes_before, stats.bytes_after) == (3, 120_000, 2 * 100 * 8)
    assert stats.relative_error == pytest.approx(np.linalg.norm(lost) / np.linalg.norm(x))
    assert stats.encode_seconds > 0 < stats.decode_seconds
    assert (idle.ratio, idle.relative_error) == (None, None)


def test_ranks_that_differ_in_key_get_a_mismatch():
    def job(comm):
        comm.all_reduce(np.ones(9), codec="randomk", key=0).wait()
        with pytest.raises(ac.Mismatch, match=r"key=0.*key=1"):
            comm.all_reduce(np.ones(9), codec="randomk", key=comm.rank).wait()

    assert len(run(job, 2)) == 2
