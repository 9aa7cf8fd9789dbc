import asyncio

import ml_dtypes
import numpy as np
import pytest

import actorcomm as ac
from actorcomm.actors import Worker, call_until_answered
from actorcomm.compression import TopK
from actorcomm.compression.actor import Compressor, Decode, Encode, Tensor

CODEC = TopK(k=2)


class Ranks:
    """The compressors of two ranks, with this test as the gather between them."""

    def __init__(self, refs, residuals):
        self.refs, self.residuals = refs, residuals

    async def ask(self, ref, message):
        return await call_until_answered(ref, message)

    async def encode(self, gradients, key="w", scale=1.0):
        return [
            await self.ask(ref, Encode(CODEC, [Tensor(gradient, key)], scale))
            for ref, gradient in zip(self.refs, gradients, strict=True)
        ]

    async def reduce(self, gradients, key="w", scale=1.0, divisor=1):
        answers = await self.encode(gradients, key, scale)
        gathered = [encoded for encoded, _ in answers]
        [first], [second] = [
            await self.ask(ref, Decode(CODEC, [key], residuals, gathered, divisor))
            for ref, (_, residuals) in zip(self.refs, answers, strict=True)
        ]
        assert first.tobytes() == second.tobytes()
        return first

    def owed(self, key="w"):
        return [residuals[key].tolist() for residuals in self.residuals]


@pytest.fixture
async def ranks():
    worker, stores = Worker("compressor"), [{}, {}]
    children = [
        ac.Child(name, Compressor, kwargs={"residuals": store, "worker": worker})
        for name, store in zip("ab", stores, strict=True)
    ]
    async with ac.Supervisor(children, max_restarts=1000) as top:
        yield Ranks([top["a"], top["b"]], stores)
    worker.stop()


def pair(dtype=np.float32):
    return np.array([[1, -9, 3, 0.5], [4, 1, 2, 0]], dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
async def test_what_is_left_out_is_sent_later(ranks, dtype):
    gradients = pair(dtype)
    total = await ranks.reduce(gradients, divisor=2)
    assert total.tolist() == [2, -4.5, 2.5, 0]
    assert total.dtype == (np.float64 if dtype is np.float64 else np.float32)
    assert ranks.owed() == [[1, 0, 0, 0.5], [0, 1, 0, 0]]
    assert np.array_equal(gradients, pair(dtype))
    assert (await ranks.reduce(np.zeros_like(gradients))).tolist() == [1, 1, 0, 0.5]


@pytest.mark.parametrize("trouble", ["none", "repeats", "kills"])
async def test_the_sum_sent_plus_the_residuals_is_the_sum_of_the_gradients(ranks, trouble):
    rng = np.random.default_rng(0)

    async def troubled(ref, message):
        first = asyncio.create_task(call_until_answered(ref, message))
        if trouble == "kills":
            for _ in range(rng.integers(5)):
                await asyncio.sleep(0)
            ref.kill()
        answer = await first
        return await call_until_answered(ref, message) if trouble == "repeats" else answer

    ranks.ask = troubled
    # Whole numbers add exactly. Each gradient is in Fortran order.
    steps = rng.integers(-99, 99, (12, 2, 3, 4)).astype(np.float32).transpose(0, 1, 3, 2)
    sent = sum([await ranks.reduce(gradients, scale=0.5) for gradients in steps])
    assert np.array_equal(sent + np.sum(ranks.owed(), axis=0), steps.sum(axis=(0, 1)).ravel() / 2)


async def test_an_exchange_that_does_not_commit_leaves_the_residuals_alone(ranks):
    await ranks.reduce(pair())
    await ranks.encode(pair())
    assert ranks.owed() == [[1, 0, 0, 0.5], [0, 1, 0, 0]]


async def test_residuals_are_kept_by_key_and_not_without_one(ranks):
    for key in ("w", 0, None, None):
        assert (await ranks.reduce(pair(), key)).tolist() == [4, -9, 5, 0]
    assert list(ranks.residuals[0]) == ["w", 0]


@pytest.mark.parametrize(
    "bad",
    [
        [[0, 0, 0, 0], [np.inf, 1, 1, 1]],
        [[np.nan] * 4, [1, 2, 3, 4]],
        [[np.inf] * 4, [-np.inf] * 4],
        [[3e38, 1, 2, 3], [3e38, 1, 2, 3]],
    ],
    ids=["inf", "more-than-k", "opposite", "only-in-the-sum"],
)
async def test_an_overflow_is_seen_by_all_and_does_not_poison_the_residuals(ranks, bad):
    await ranks.reduce(pair())
    assert not np.isfinite(await ranks.reduce(np.float32(bad))).all()
    assert ranks.owed() == [[1, 0, 0, 0.5], [0, 1, 0, 0]]
    assert (await ranks.reduce(np.zeros((2, 4), np.float32))).tolist() == [1, 1, 0, 0.5]


@pytest.mark.parametrize(("shape", "expected"), [((0,), []), ((3, 0, 5), []), ((), [2])])
async def test_empty_tensors_and_single_values_pass(ranks, shape, expected):
    assert (await ranks.reduce([np.ones(shape, np.float32)] * 2)).tolist() == expected
