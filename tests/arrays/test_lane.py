"""The native loop that runs programs. With no patience, one thread can play all members."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from actorcomm.arrays._native import DONE, FLAG_BYTES, KERNELS, PAUSED, STALLED, Lane
from actorcomm.schedules.program import Code, Instruction, Place, copy, encode, meet, reduce

SLOTS, FRONT, BACK, TARGET, SOURCE = range(5)
FOREVER_NS = 10**11
INPUT = Instruction(Code.INPUT, source=SOURCE)


def lanes(size):
    segment = bytearray(size * FLAG_BYTES + 4 * 64)
    return [Lane(segment, index, size, 64, 64) for index in range(size)]


def test_a_program_stalls_until_all_have_signalled_and_goes_on_where_it_stopped():
    first, second, third = lanes(3)
    program = encode([*copy(Place(TARGET), Place(SOURCE), 1), *meet(1)])
    target = bytearray(1)
    assert (first.run(program, 0, target, b"a"), first.behind()) == (STALLED, [1, 2])
    assert (third.run_briefly(encode(meet(1)), 1000), first.behind()) == (STALLED, [1])
    assert second.run(encode(meet(1)), 0) == DONE
    assert first.run(program, 0, target, b"b") == DONE
    assert (target, first.finished, first.in_progress) == (b"a", 1, False)
    assert first.run(encode(meet(1)), 0) == STALLED  # The last exchange's signals do not count.


@pytest.mark.parametrize("ending", [DONE, STALLED], ids=["signal", "halt"])
def test_another_thread_ends_a_wait(ending):
    waiter, peer = lanes(2)
    with ThreadPoolExecutor(1) as threads:
        status = threads.submit(waiter.run, encode(meet(1)), FOREVER_NS)
        while not waiter.behind() and not status.done():
            pass
        peer.run(encode(meet(1)), 0) if ending == DONE else waiter.halt()
        assert status.result(30) == ending


def test_a_halted_lane_holds_before_the_commit_until_it_is_allowed():
    [lane], target = lanes(1), bytearray(2)
    program = encode([Instruction(Code.COMMIT), *copy(Place(TARGET), Place(SOURCE), 2)])
    lane.halt()
    assert (lane.run(program, 0, target, b"ok"), target, lane.finished) == (STALLED, b"\0\0", 0)
    assert lane.held
    lane.allow_commit()
    assert (lane.run(program, 0, target, b"ok"), target, lane.finished) == (DONE, b"ok", 1)


@pytest.mark.parametrize(
    ("headers", "status"), [(b"ab1ab2ab", DONE), (b"ab.ab.aB", PAUSED), (b"Ab.ab.ab", PAUSED)]
)
def test_a_match_pauses_unless_all_headers_are_equal(headers, status):
    match = Instruction(Code.MATCH, 0, 0, TARGET, 3, 2)
    assert lanes(3)[0].run(encode([match]), 0, headers) == status


def test_another_program_takes_the_place_of_a_paused_one():
    [lane], target = lanes(1), bytearray(2)
    paused = encode([*copy(Place(TARGET), Place(SOURCE), 1), Instruction(Code.PAUSE)])
    assert [lane.run(paused, 0, target, text) for text in (b"a", b"b")] == [PAUSED, PAUSED]
    assert lane.run(encode(copy(Place(TARGET, 1), Place(SOURCE), 1)), 0, target, b"c") == DONE
    assert target == b"ac"


def test_slots_alternate_and_a_swap_lasts():
    [lane], seen = lanes(1), bytearray(3)
    write = [*copy(Place(SLOTS), Place(SOURCE), 1), *copy(Place(FRONT), Place(SOURCE, 1), 1)]
    read = [step for r in (SLOTS, FRONT, BACK) for step in copy(Place(TARGET, r), Place(r), 1)]
    lane.run(encode([*write, Instruction(Code.SWAP)]), 0, seen, b"sc")
    for expected in (b"\0\0c", b"s\0c"):
        lane.run(encode(read), 0, seen)
        assert seen == expected


@pytest.mark.parametrize(
    "program",
    [
        copy(Place(TARGET), Place(SOURCE), 9),
        copy(Place(TARGET, 1), Place(SOURCE), 8, stream=True),
        copy(Place(TARGET), Place(SOURCE, 1), 8),
        copy(Place(TARGET, -1), Place(SOURCE), 1),
        copy(Place(TARGET), Place(SOURCE), -1),
        copy(Place(TARGET, 2**63 - 1), Place(SOURCE), 2),
        copy(Place(TARGET), Place(SOURCE + 1), 1),
        copy(Place(-1), Place(SOURCE), 1),
        copy(Place(SLOTS, 64), Place(SOURCE), 1),
        copy(Place(SOURCE), Place(TARGET), 1),  # It is read-only.
        reduce(Place(SOURCE), [Place(TARGET)] * 2, 0, 8),
        reduce(Place(TARGET), [Place(SOURCE), Place(SOURCE, 1)], 0, 8),
        reduce(Place(TARGET), [Place(SOURCE)], 0, 8),
        reduce(Place(TARGET), [Place(SOURCE)] * 1025, 0, 8),
        reduce(Place(TARGET), [Place(SOURCE)] * 2, len(KERNELS), 8),
        reduce(Place(TARGET), [Place(SOURCE)] * 2, -1, 8),
        [Instruction(Code.REDUCE, TARGET, 0, 0, 3, 8), INPUT, INPUT],
        [Instruction(Code.MATCH, 0, 0, SOURCE, 5, 4)],
        [Instruction(Code.MATCH, 0, 0, SOURCE, -1, 4)],
        [Instruction(max(Code) + 1)],
    ],
)
def test_an_instruction_out_of_range_is_refused_and_writes_nothing(program):
    target, code = bytearray(8), encode([Instruction(Code.SWAP), *program])
    with pytest.raises(ValueError, match="instruction 1 is invalid"):
        lanes(2)[0].run(code, 0, target, b"12345678")
    assert target == bytes(8)
    target.clear()  # It could not be resized if the lane still held it.


@pytest.mark.parametrize(
    "layout", [(0, 1, 0, 1), (1, 1, 0, 0), (-1, 1, 0, 0), (0, 2, 0, 0), (0, 1, -8, 8)]
)
def test_a_segment_of_another_layout_is_refused(layout):
    with pytest.raises(ValueError, match="does not have that layout"):
        Lane(bytearray(FLAG_BYTES), *layout)
