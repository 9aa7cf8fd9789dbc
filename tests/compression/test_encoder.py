"""Codecs of the user's own."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.compression import Encoder
from actorcomm.testing import simulate


@dataclass
class Head(Encoder):
    """It returns a view of its input."""

    count: int = 2

    def encode(self, values, seed):
        return (values[: self.count],)

    def decode(self, encoded, out):
        out.fill(0)
        out[: len(encoded[0])] = encoded[0]


class Whole(Encoder):
    blockwise = True

    def __init__(self):
        self.seeds = []

    def encode(self, values, seed):
        assert np.isfinite(values).all()
        self.seeds.append(seed)
        return np.rint(values).astype(np.int16), values.size

    def decode(self, encoded, out):
        assert encoded[1] == out.size
        out[:] = encoded[0]


def test_it_gets_error_feedback_and_statistics():
    def job(comm):
        x = np.arange(4.0) + comm.rank
        sent = [comm.all_reduce(x, codec=Head(n), key="x").wait().tolist() for n in (2, 4)]
        return sent, comm.stats().codecs["Head(count=2)"].ratio

    assert simulate(job, 2).values[0] == ([[1, 3, 0, 0], [1, 3, 10, 14]], 2)


def test_a_blockwise_one_never_sees_an_overflow_and_gets_a_seed_for_each_share():
    codec, x = Whole(), np.arange(3000.0)

    def job(comm):
        assert np.array_equal(comm.all_reduce(x + 0.1, "mean", codec=codec).wait(), x)
        assert np.isnan(comm.all_reduce(x + [0, np.inf, 0][comm.rank], codec=codec).wait()).all()

    simulate(job, 3)
    assert len(set(codec.seeds)) == 2 * 3 * 3  # calls, ranks and shares


def test_ranks_whose_settings_or_forms_differ_get_a_mismatch():
    def job(comm):
        class Uneven(Head):
            blockwise = True

            def encode(self, values, seed):
                return (values[: 1 + comm.rank],)

        for codec in (Head(1 + comm.rank), Uneven()):
            with pytest.raises(ac.Mismatch):
                comm.all_reduce(np.ones(512), codec=codec).wait()
        return comm.all_reduce(1).wait()

    assert simulate(job, 2).values == {0: 2, 1: 2}


@pytest.mark.parametrize(
    ("encode", "complaint"),
    [
        (lambda values: values, "must return a tuple of one or more arrays; got ndarray"),
        (lambda values: ("text",), "must be an array"),
        (lambda values: 1 / 0, r"ZeroDivisionError.*test_encoder.py"),
    ],
)
def test_a_faulty_one_is_named_as_its_rank_leaves(encode, complaint):
    class Faulty(Head):
        def encode(self, values, seed):
            return encode(values)

    with ac.connect() as comm, pytest.raises(ac.Disconnected, match=complaint) as caught:
        comm.all_reduce(np.ones(4), codec=Faulty()).wait()
    assert "in _checked" in caught.value.__notes__[0]


def sends_while_it_encodes(comm):
    """Rank 0 cannot encode its second bucket until rank 1 has got the first."""
    from tests.jobs import await_mark, mark

    class Waiting(Head):
        def encode(self, values, seed):
            assert threading.current_thread().name == "actorcomm compressor"
            if (comm.rank, values[0]) == (0, 20):
                await_mark("the first has arrived")
            return super().encode(values, seed)

        def decode(self, encoded, out):
            if (comm.rank, encoded[0][0]) == (1, 10):
                mark("the first has arrived")
            super().decode(encoded, out)

    x = [np.full(1 << 20, start + comm.rank, np.float32) for start in (10, 20)]
    return [total[0] for total in comm.all_reduce(x, codec=Waiting()).wait()]


def test_one_bucket_travels_while_the_next_is_encoded(jobs):
    assert jobs.run(sends_while_it_encodes, 2) == {0: [21, 41], 1: [21, 41]}
