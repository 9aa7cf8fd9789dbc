"""The schedules under random interleavings. The machine checks every step and every result."""

import itertools
import random

import pytest

from actorcomm.schedules import shared_memory as schedules
from actorcomm.schedules.pattern import Kind
from actorcomm.schedules.program import BACK_CELLS, FRONT_CELLS, Code
from tests.schedules.machine import Call, Host


def tiny_seats(size, cell_bytes=128, piece_bytes=64):
    sizes = {
        "payload_bytes": 80,
        "relay_bytes": 64,
        "window_bytes": cell_bytes * max(1, size - 1),
        "piece_bytes": piece_bytes,
        "repeat_bytes": 200,
        "stream_area_from_bytes": 500,
        "stream_target_from_bytes": 700,
    }
    return [schedules.Seat(index, size, **sizes) for index in range(size)]


def random_call(rng, seat):
    def counts():
        return tuple(rng.choice([0, 0, 1, 40, 41, 64, 65, 130]) for _ in range(seat.size))

    kind = rng.choice([*Kind, Kind.ALL_REDUCE])
    if kind is not Kind.ALL_REDUCE:
        rows = tuple(counts() for _ in range(seat.size))
        return Call(kind, rows if kind is Kind.ALL_TO_ALL else rows[0])
    one_round = seat.size * min(seat.piece_bytes, seat.cell_bytes)
    edges = [seat.cell_bytes, one_round, 2 * one_round]
    large = [rng.choice(edges) + rng.choice([-1, 0, 1]), rng.randrange(3 * one_round)]
    return Call(kind, (rng.choice([0, 1, 8, 28, *large, *large]),))


def random_exchange(rng, seat):
    calls = [random_call(rng, seat)] * seat.size
    if rng.random() < 0.2:
        calls[rng.randrange(seat.size)] = random_call(rng, seat)
    sharing = rng.choice([0, 0.5, 1])
    for member, call in enumerate(calls):
        calls[member] = call = call._replace(guesses=rng.random() < 0.9)
        if call.kind is Kind.ALL_REDUCE:
            shared = schedules.area_bytes(seat, call.pattern(member)) > 0 and rng.random() < sharing
            calls[member] = call._replace(shared=shared, in_place=rng.random() < 0.5)
    return calls


def play(size, seed):
    rng = random.Random(seed)
    seats = tiny_seats(size, rng.choice([64, 128]), rng.choice([64, 128]))
    host = Host(seats, [random_exchange(rng, seats[0]) for _ in range(6)])
    host.run(rng, frozen_after_commit_of=rng.randrange(6))
    return [member.finished for member in host.members]


@pytest.mark.parametrize("size", range(1, 10))
def test_any_sequence_of_exchanges_gives_each_member_the_exact_result(size):
    for seed in range(80 // size):
        assert play(size, seed) == [6] * size


@pytest.mark.parametrize("size", [2, 3, 4])
def test_any_subset_of_the_inputs_may_be_read_in_place(size):
    rng, small = random.Random(size), [Call(Kind.ALL_REDUCE, (8,))] * size
    for subset in itertools.product([False, True], repeat=size):
        large = [
            Call(Kind.ALL_REDUCE, (3 * 64 * size - 70,), shared, in_place=True) for shared in subset
        ]
        host = Host(tiny_seats(size), [small, large, small, large])
        host.run(rng, frozen_after_commit_of=3)
        assert [member.finished for member in host.members] == [4] * size


@pytest.mark.parametrize("dropped", [Code.SWAP, Code.WAIT, Code.COMMIT])
def test_the_machine_notices_a_broken_schedule(monkeypatch, dropped):
    def broken(*call, whole=schedules.body):
        opening, rest = whole(*call)
        return schedules.Body(opening, (step for step in rest if step.code != dropped))

    monkeypatch.setattr(schedules, "body", broken)
    with pytest.raises(AssertionError):
        [play(3, seed) for seed in range(40)]


@pytest.mark.parametrize("size", [2, 3, 9, 64])
def test_cells_are_whole_lines_that_do_not_overlap(size):
    seat = schedules.Seat(0, size)
    cells = [seat.cell(*pair) for pair in itertools.permutations(range(size), 2)]
    starts = range(0, seat.cells_bytes, seat.cell_bytes)
    assert sorted(cells) == list(itertools.product([FRONT_CELLS, BACK_CELLS], starts))
    assert seat.cell_bytes % schedules.LINE_BYTES == 0
    assert seat.cell_bytes * (size - 1) <= seat.window_bytes
