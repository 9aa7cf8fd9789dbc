"""State goes over in checked chunks."""

import os
import random
import time

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays import values
from actorcomm.comm import handover
from actorcomm.testing import Kill, inject, simulate, sleep
from tests.jobs import sync_until_size


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(handover, "CHUNK_BYTES", 256)


def state_of(seed):
    rng = np.random.default_rng(seed)
    arrays = [
        rng.normal(size=rng.integers(0, 12, rng.integers(0, 3))).astype(kind)
        for kind in rng.choice(["i1", "f4", ">f8", "c16"], 8)
    ]
    return {"seed": seed, "arrays": arrays, 7: (arrays[0].T, np.arange(300.0)[::-3])}


def test_the_chunks_together_are_the_packed_value():
    for seed in range(100):
        parcel, packed = handover.Parcel(state := state_of(seed)), values.pack(state, "it")
        chunks = [parcel.chunk(number) for number in range(-(-parcel.nbytes // 256))]
        assert {chunk.nbytes for chunk in chunks[:-1]} == {256}
        assert (parcel.outline, b"".join(chunks)) == (packed.outline, packed.data.tobytes())


def test_each_shard_gets_its_own_whether_it_is_broadcast_or_not():
    shards = [0, 0, 1, 0, 2, 0, 1]
    result = simulate(
        lambda comm: comm.sync(state_of(comm.rank), shard=shards[comm.rank]).wait(), [4, 3]
    )
    for rank, shard in enumerate(shards):
        np.testing.assert_equal(result.values[rank], state_of(shards.index(shard)))


def test_only_the_taker_gets_the_bytes(monkeypatch):
    monkeypatch.setattr(handover, "CHUNK_BYTES", 1 << 18)

    def sync(comm):
        comm.sync(np.zeros(1 << 20, np.uint8), shard=max(1, comm.rank)).wait()

    assert 1 << 20 < simulate(sync, 6).bytes_sent < 1.1 * (1 << 20)


@pytest.mark.parametrize("seed", range(12))
def test_the_donor_may_die_at_any_point(seed):
    def live(comm):
        state = comm.sync(state_of(99 if comm.joined_late else 0)).wait()
        if comm.rank == 2 and not comm.joined_late:
            inject(Kill(2))
        while comm.rank < 2 and not comm.joined_late and not comm._engine.waiting_doors:
            sleep(0.01)
        if comm.rank == 0 and not comm.joined_late:
            inject(Kill(0, during=random.Random(seed).randint(4, 14)))
        return state if comm.joined_late else comm.sync(state).wait()

    result = simulate(live, 3, seed=seed, restarts=1)
    assert any("rank 0 was killed" in line for line in result.log)
    for rank in (1, 2):
        np.testing.assert_equal(result.values[rank], state_of(0))


@pytest.mark.parametrize("victim", [handover._OUTLINE, 2])
@pytest.mark.parametrize("times", [2, 3])
def test_a_damaged_chunk_is_sent_again_but_not_for_ever(monkeypatch, victim, times):
    take, damaged = handover.Handover._take, []

    def flip_a_bit(self, number, checksum, chunk):
        if number == victim and self._party.place == 1 and len(damaged) < times:
            damaged.append(chunk := bytearray(chunk))
            chunk[5] ^= 1
            chunk = bytes(chunk) if number < 0 else np.frombuffer(chunk, np.uint8)
        take(self, number, checksum, chunk)

    def sync(comm):
        if times == handover.MAX_TRIES:
            with pytest.raises(ac.StateLost, match="from rank 0 failed its checksum 3 times"):
                comm.sync(state_of(comm.rank)).wait()
        return comm.sync(state_of(comm.rank)).wait()

    monkeypatch.setattr(handover.Handover, "_take", flip_a_bit)
    np.testing.assert_equal(simulate(sync, 3).values, dict.fromkeys(range(3), state_of(0)))
    assert len(damaged) == times


def takes_a_gigabyte(failure_timeout):
    count = 1 << 25
    is_first = (os.environ["ACTORCOMM_RANK"], os.environ["ACTORCOMM_INCARNATION"]) == ("0", "0")
    state = [np.arange(n * count, (n + 1) * count) for n in range(4 * is_first)]
    with ac.connect(failure_timeout=failure_timeout, op_timeout=60) as comm:
        comm.barrier().wait()
    with ac.connect(failure_timeout=failure_timeout, op_timeout=failure_timeout) as comm:
        began = time.monotonic()
        state = sync_until_size(comm, state, 2)
        seconds = time.monotonic() - began
    return [(part[0], part[-1], part.sum()) for part in state], seconds


def test_a_gigabyte_trips_no_timeout_of_a_second(jobs):
    results, count = jobs.run(takes_a_gigabyte, [1, 1], 1.0), 1 << 25
    ends = [(n * count, (n + 1) * count - 1) for n in range(4)]
    assert results[1][0] == [(low, high, (low + high) * count // 2) for low, high in ends]
    print(f"it took {results[1][1]:.1f} s")
