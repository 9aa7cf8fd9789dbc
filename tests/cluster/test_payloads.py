"""The wire's codec: what it takes comes back the same, and no bytes crash it."""

import dataclasses
import random
import tracemalloc

import msgpack
import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays import dtypes
from actorcomm.cluster import payloads, registry
from actorcomm.cluster.framing import FRAME_BYTES, Deframer, Framer
from actorcomm.protocol import records


@ac.message
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: object = None


@ac.message(name="tests.Box")
@dataclasses.dataclass(kw_only=True)
class Box:
    content: object
    opened: int = dataclasses.field(default=0, init=False)

    def __post_init__(self):
        self.opened += 1


def trip(value):
    return payloads.decode(payloads.encode(value, None), None)


def random_array(rng):
    shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
    numbers = np.arange(1, 1 + int(np.prod(shape))).reshape(shape)
    array = numbers.astype(dtypes.by_name(rng.choice(dtypes.NAMES)))
    unaligned = np.ndarray(shape, array.dtype, bytearray(array.nbytes + 1), 1)
    unaligned[...] = array
    layouts = [array, array.T, np.broadcast_to(array, (2, *shape)), unaligned, np.flip(array)]
    if array.dtype.kind in "iuc":
        layouts.append(array.astype(array.dtype.newbyteorder()))
    return rng.choice([*layouts, array.dtype.type(3)])


def random_value(rng, depth=0):
    def several():
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]

    leaves = [
        lambda: rng.choice([None, True, False, "", "é\udc80", float("inf"), 1.5 - 2j]),
        lambda: rng.getrandbits(rng.choice([3, 63, 64, 200])) * rng.choice([1, -1]),
        lambda: rng.randbytes(rng.randrange(40)),
        rng.random,
        lambda: random_array(rng),
    ]
    keys = [1, "key", (2, "pair"), None, 1 << 70, Point(1)]
    branches = [
        several,
        lambda: tuple(several()),
        lambda: dict(zip(rng.sample(keys, 3), several(), strict=False)),
        lambda: Point(several(), random_value(rng, depth + 1)),
        lambda: Box(content=random_value(rng, depth + 1)),
    ]
    return rng.choice(leaves + branches * (depth < 4))()


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.shape, got.dtype) == (sent.shape, dtypes.native(sent.dtype))
        assert got.flags.carray
        assert (got == sent).all()
    elif dataclasses.is_dataclass(sent):
        for field in dataclasses.fields(sent):
            assert_same(getattr(got, field.name), getattr(sent, field.name))
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    else:
        assert got == sent


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(data))
        huge = rng.choice([b"\xdd", b"\xdf", b"\xc6", b"\xcf", b"\xd3"]) + b"\x7f\xff\xff\xff"
        data[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(1), rng.randbytes(2), huge])
    return bytes(data[: rng.choice([None, None, rng.randrange(1, len(data) + 1)])])


def test_values_come_back_the_same():
    rng = random.Random(0)
    for _ in range(700):
        assert_same(trip(value := random_value(rng)), value)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    sent = torch.arange(6.0, requires_grad=True).reshape(2, 3).T.to(torch.bfloat16)
    got = trip(Point(sent)).x
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, sent)


def test_mutated_and_random_payloads_decode_or_are_refused_in_little_memory():
    rng, refused = random.Random(1), 0
    valid = [payloads.encode([random_value(rng), random_value(rng)], None) for _ in range(300)]
    inputs = [mutated(rng, data) for data in valid * 10]
    inputs += [rng.randbytes(rng.randrange(1, 50)) for _ in range(1000)]
    inputs.append(b"\xdd\x00\x01\x00\x00" * 1000 + bytes(70_000))
    tracemalloc.start()
    try:
        for data in inputs:
            try:
                payloads.decode(data, None)
            except ac.InvalidArgument:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert 1000 < refused < len(inputs)


@pytest.mark.parametrize(("shape", "at"), [([8], -64), ([-1], 0), ([65], 0), ([1], 1)])
def test_an_array_cannot_reach_outside_its_data(shape, at):
    def payload(shape, at):
        node = msgpack.packb([5, "uint8", shape, at])
        return (b"\xc1" + len(node).to_bytes(4, "little") + node).ljust(128, b"\x07")

    assert payloads.decode(payload([64], 0), None).tolist() == [7] * 64
    with pytest.raises(ac.InvalidArgument, match="malformed"):
        payloads.decode(payload(shape, at), None)


def read_all(frames):
    deframer, read = Deframer(), []
    for frame in frames:
        for record in deframer.read(bytes(frame)):
            if isinstance(record, records.Bulk):
                deframer.expect(record)
            elif isinstance(record, records.Carrier):
                read.append(bytes(deframer.payload_of(record)))
    return read


def test_frames_carry_payloads_of_any_size_and_any_gap_shows():
    rng, frames = random.Random(2), []
    sizes = [1, FRAME_BYTES, 5, FRAME_BYTES + 1, FRAME_BYTES - 40, 3 * FRAME_BYTES, FRAME_BYTES, 9]
    framer, sent = Framer(frames.append), [rng.randbytes(size) for size in sizes]
    for payload in sent:
        framer.add(records.Cast(payload, "x", False))
    framer.flush()
    assert read_all(frames) == sent
    assert max(map(len, frames)) < 1 << 20
    for lost in range(len(frames) - 1):
        with pytest.raises(ValueError, match=r"missing|malformed"):
            read_all(frames[:lost] + frames[lost + 1 :])


def test_mutated_frames_are_read_or_refused():
    rng, frames, refused = random.Random(3), [], 0
    framer = Framer(frames.append)
    framer.add(records.Call(b"\x01", "x", 1, (("x@a", "token"),)))
    framer.add(records.Died(1, ("KeyError", "text", "traceback"), True))
    framer.add(records.There(2, ("127.0.0.1", 1), False))
    framer.flush()
    assert read_all(frames) == [b"\x01"]
    for _ in range(3000):
        try:
            read_all([mutated(rng, frames[0])])
        except ValueError:
            refused += 1
    assert 1000 < refused < 3000


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"k": v}, Point])
def test_nesting_ends_at_100(wrap):
    value = 1
    for _ in range(100):
        value = wrap(value)
    assert trip(value) == value
    with pytest.raises(ac.InvalidArgument, match="nested more than 100 deep"):
        payloads.encode(wrap(value), None)


def test_a_message_past_the_size_limit_is_refused_before_it_is_copied():
    with pytest.raises(ac.InvalidArgument, match=r"at most 256 MiB .* send it in parts"):
        payloads.encode(np.broadcast_to(1.0, (1 << 40,)), None)


def test_fields_that_differ_are_named(monkeypatch):
    payload = payloads.encode(Point(1, 2), None)
    monkeypatch.delitem(registry.by_name, "Point")
    ac.message(dataclasses.make_dataclass("Point", ["x", "z"]))
    with pytest.raises(ac.InvalidArgument, match=r"\(x, y\) on the sending .* \(x, z\) on the rec"):
        payloads.decode(payload, None)


def test_only_a_dataclass_with_a_free_name_is_registered():
    stranger = dataclasses.make_dataclass("Point", ["x"])
    stranger.__module__ = "elsewhere"
    with pytest.raises(ac.InvalidArgument, match=r"already the message 'Point'.*name=\.\.\."):
        ac.message(stranger)
    with pytest.raises(ac.InvalidArgument, match="is no dataclass"):
        ac.message(dict)
    with pytest.raises(ac.InvalidArgument, match="is a Heir, which cannot be sent"):
        payloads.encode(type("Heir", (Box,), {})(content=1), None)
