"""The CUDA kernels against the host's arithmetic, bit for bit."""

import itertools
import math

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays import kernels, launch, sums
from actorcomm.arrays._native import KERNELS
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import by_name
from actorcomm.optim.rules import Rule
from tests.arrays.awkward import assert_same_bits, awkward
from tests.arrays.rule_cases import RULES, TYPES, without_kernel

REALS = [np.dtype(np.float32), np.dtype(np.float64)]


def on_one_gpu(jobs, gpus, function):
    return jobs.start(function, 1, restarts=0, environment=gpus(1)).results()[0]


def combines(comm):
    import cupy

    from tests.arrays.test_kernels import reference

    launch.MAX_BLOCKS, rng, checked = 2, np.random.default_rng(0), []

    def check(rows, op):
        on_host, on_gpu = np.empty_like(rows[0]), cupy.asarray(rows)
        kernels.combine(on_host, rows, op)
        kernels.combine(on_gpu[-1], on_gpu, op)
        result, what = on_gpu.get(), (op, rows.dtype, rows.shape)
        assert result[:-1].tobytes() == rows[:-1].tobytes(), what
        assert_same_bits(result[-1], on_host, what)
        return result[-1]

    for kernel in (kernel for kernel in KERNELS if "longdouble" not in kernel):
        op, dtype = kernel.split(":")[0], by_name(kernel.split(":")[1])
        for shape in [(1, 33), (2, 0), (2, 3001), (3, 1025), (70, 1)]:
            result = check(rows := awkward(rng, shape, dtype), op)
            # numpy has its own ways with bools' bytes, complex products, and 0 against -0.
            if dtype.kind in "iu" or (op in ("sum", "mean") and dtype.kind != "b"):
                assert_same_bits(result, reference(op, list(rows)), kernel)
        if dtype.name in ("float16", "bfloat16"):
            every = np.arange(1 << 16, dtype=np.uint16)
            check(np.stack([every, every + 1]).view(dtype), op)
        checked.append(kernel)
    assert this_rank.require().to_host.copies == this_rank.require().to_device.copies == 0
    return checked, check(np.array([[40000, 2**-24]] * 4, np.float16), "mean").tolist()


def test_rows_combine_as_in_the_c_kernels(jobs, gpus):
    checked, mean = on_one_gpu(jobs, gpus, combines)
    assert checked == [kernel for kernel in KERNELS if "longdouble" not in kernel]
    assert mean == [40000, 2**-24]


def does_arithmetic(comm):
    import cupy

    np.seterr(all="ignore")
    launch.MAX_BLOCKS, rng = 2, np.random.default_rng(1)
    for name, shape in itertools.product("fdFD", [(0,), (1,), (3, 700)]):
        array = awkward(rng, shape, np.dtype(name))
        kernels.divide(on_gpu := cupy.asarray(array), 3)
        parts = array.view(array.real.dtype)
        assert_same_bits(on_gpu.get().view(parts.dtype), parts / 3, name)
    for real, index in itertools.product(REALS, (np.uint32, np.uint64)):
        total, values = awkward(rng, (3000,), real), awkward(rng, (2000,), real)
        indices = rng.permutation(3000)[:2000].astype(index)
        kernels.add_at(on_gpu := cupy.asarray(total), cupy.asarray(indices), cupy.asarray(values))
        total[indices] += values
        assert_same_bits(on_gpu.get(), total, (real, index))
    norms = []
    for real, scale in [(REALS[0], 1), (REALS[0], 1e-41), (REALS[0], 1e30), (REALS[1], 1)]:
        for shapes in [[(0,)], [(), (0,), (5, 60)], [(3,), (300, 501), (70_000,)]]:
            arrays = [np.array(rng.normal(0, scale, shape), real) for shape in shapes]
            on_gpu, before = [cupy.asarray(each) for each in arrays], this_rank.require().to_host
            ours = kernels.sum_of_squares(on_gpu)
            copied = this_rank.require().to_host - before
            assert (copied.copies, copied.bytes) == (1, 8)
            assert ours == kernels.sum_of_squares(arrays)
            flat = np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
            norms.append((ours, math.fsum(flat**2)))
    return norms


def test_division_scattering_and_norms_equal_the_hosts(jobs, gpus):
    for ours, exact in on_one_gpu(jobs, gpus, does_arithmetic):
        assert ours == pytest.approx(exact, rel=1e-13, abs=0)


def keeps_sums(comm):
    import cupy

    from tests.arrays.test_sums import FIXED_POINTS, VALUE_TYPES, hard_to_round

    np.seterr(all="ignore")
    launch.MAX_BLOCKS, rng, spills = 2, np.random.default_rng(3), set()

    def on_both_sides(function, *arguments):
        on_gpu = [cupy.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments]
        function(*on_gpu)
        function(*arguments)
        for theirs, ours in zip(on_gpu, arguments, strict=True):
            if isinstance(ours, np.ndarray):
                assert_same_bits(theirs.get(), ours, (function, ours.dtype, ours.shape))

    cases = [
        np.asarray(awkward(rng, shape, dtype))
        for dtype, shape in itertools.product(VALUE_TYPES[:-1], [(), (0,), (3, 211)])
    ]
    for values, is_first in itertools.product([*cases, hard_to_round()], (True, False)):
        values, fixed = values.T, rng.integers(-(2**63), 2**63, values.T.shape)
        for factor, limit in FIXED_POINTS:
            spilled = np.zeros(1, np.int64)
            on_both_sides(sums.add_fixed, fixed, values, factor, is_first, limit, spilled)
            spills.add(int(spilled[0]))
        for real in REALS:
            total = awkward(rng, values.shape, real)
            on_both_sides(sums.add_scaled, total, values, 1 / 3, is_first)
            on_both_sides(sums.from_fixed, total, fixed, 1e-50)
    with pytest.raises(ValueError, match="on one side of the bus"):
        sums.add_scaled(cupy.zeros(3), np.zeros(3), 1, True)
    assert this_rank.require().to_host.copies == this_rank.require().to_device.copies == 0
    return spills


def test_running_sums_equal_the_hosts(jobs, gpus):
    assert on_one_gpu(jobs, gpus, keeps_sums) == {0, 1}


@np.errstate(all="ignore")
def follow_the_host(cupy, rule, weights, gradients, compare):
    """The weights on the GPU are every other element of a transposed array."""
    memory = cupy.asarray(np.stack([weights.T, weights.T], axis=-1))
    on_gpu, before, moments, moments_on_gpu = memory[..., 0].T, weights.copy(), {}, {}
    for count, gradient in enumerate(gradients, 1):
        rule._apply(on_gpu, cupy.asarray(gradient), 1 / 3, moments_on_gpu, count)
        rule._apply(weights, gradient.copy(), 1 / 3, moments, count)
        compare(memory.get()[..., 0].T, weights)
        assert moments.keys() == moments_on_gpu.keys()
        for name, moment in moments.items():
            compare(moments_on_gpu[name].get(), moment)
    assert_same_bits(memory.get()[..., 1].T, before)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


def applies_every_rule(comm):
    import cupy

    launch.MAX_BLOCKS, rng, checked = 2, np.random.default_rng(2), set()
    for rule in RULES:
        for stored, real in TYPES:
            weights, gradients = awkward(rng, (3, 211), stored), awkward(rng, (3, 3, 211), real)
            follow_the_host(cupy, rule, weights, gradients, assert_same_bits)
        for shape in [(), (0,), (3, 4)]:
            weights, *gradients = (np.array(rng.normal(size=shape), np.float32) for _ in range(4))
            follow_the_host(cupy, rule, weights.copy(), gradients, assert_same_bits)
            follow_the_host(cupy, without_kernel(rule), weights, gradients, assert_close)
        checked.add(type(rule).__name__)
    with pytest.raises(ac.InvalidArgument, match="both be on the host, or on the GPU"):
        rule._apply(cupy.zeros(3), np.zeros(3), 1, {}, 1)
    return checked


def test_every_rule_runs_on_the_gpu_and_its_kernel_gives_the_hosts_bits(jobs, gpus):
    offered = {name for name in ac.optim.__all__ if Rule in getattr(ac.optim, name).__mro__[1:]}
    assert on_one_gpu(jobs, gpus, applies_every_rule) == offered
