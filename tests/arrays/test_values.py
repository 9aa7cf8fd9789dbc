import random

import ml_dtypes
import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays import values
from actorcomm.arrays.dtypes import NAMES, by_name

PLAIN = [
    *(None, True, False, 0, -1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 7**5000),
    *(0.1, -0.0, float("inf"), 1 - 2j, "", "naïve", "\udc80", b"", b"\x00\xff"),
]
GRID = np.arange(12).reshape(3, 4)


def round_trip(value):
    outline, data = values.pack(value, "state")
    assert outline == values.outline_of(value, "state")
    reader = values.reader(outline)
    assert reader.nbytes == data.nbytes
    return reader.read(np.frombuffer(bytearray(bytes(64) + data.tobytes()), np.uint8), 64)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
        assert (got.flags.writeable, got.flags.aligned, got.flags.c_contiguous) == (True,) * 3
        assert np.array_equal(got, expected)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


def random_value(rng, depth):
    kind = rng.choice(["plain", "array", "scalar"] + ["list", "tuple", "dict"] * depth)
    if kind == "plain":
        return rng.choice(PLAIN)
    if kind in ("array", "scalar"):
        shape = [rng.randrange(4) for _ in range(rng.randrange(4) if kind == "array" else 0)]
        numbers = np.random.default_rng(rng.getrandbits(32)).uniform(0, 100, shape)
        array = np.asarray(numbers).astype(rng.choice(list(map(by_name, NAMES))))
        return rng.choice([array, array.T]) if kind == "array" else array[()]
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    if kind == "dict":
        keys = rng.sample([0, -3, 2**70, "a", "0", b"a", None, 1.5, (1, ("b",))], len(items))
        return dict(zip(keys, items, strict=True))
    return items if kind == "list" else tuple(items)


def test_random_values_come_back_with_their_types():
    for seed in range(300):
        value = random_value(random.Random(seed), 3)
        assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param([[3, "float32", [2]], (5, "0x1"), [], (), {}], id="like-an-outline"),
        pytest.param(np.random.default_rng(0).bit_generator.state, id="generator"),
        pytest.param([np.arange(3, dtype=np.uint8), np.arange(3.0)], id="misaligning"),
        pytest.param([np.array([1, 256], ">i4"), np.array(1.5, ">f8")], id="big-endian"),
        pytest.param([GRID[:, 1], GRID[::-1], GRID.T, np.broadcast_to(7, (2, 3))], id="strided"),
        pytest.param([np.zeros(0), np.zeros((3, 0, 5), ml_dtypes.bfloat16)], id="empty"),
        pytest.param([np.array(2.5), np.float64(2.5), np.bool_(True)], id="no-dimensions"),
        pytest.param([ml_dtypes.bfloat16(1.5), GRID.astype(ml_dtypes.bfloat16).T], id="bfloat16"),
    ],
)
def test_awkward_values_come_back_the_same(value):
    assert_same(round_trip(value), value)


def test_a_lone_dense_array_is_packed_without_a_copy():
    for value in (GRID, {"w": GRID}):
        outline, data = values.pack(value, "state")
        assert data is GRID
        assert not values.reader(outline).is_joined
    assert values.reader(values.pack([GRID, GRID], "state").outline).is_joined


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"a": [1, {2}]}, "state['a'][1] is a set, which cannot be sent"),
        ({3: (print,)}, "state[3][0] is a builtin_function_or_method"),
        ({"a": {frozenset(): 1}}, "a key of state['a'] is a frozenset"),
        ({"w": np.array([None])}, "state['w']: arrays of dtype object are not supported"),
        ([np.array(["x"])], "state[0]: arrays of dtype <U1 are not supported"),
        ([np.datetime64(0, "s")], "state[0]: arrays of dtype datetime64[s]"),
        ([np.ma.array([1], mask=[True])], "state[0]: it must be an array"),
    ],
)
def test_what_cannot_be_sent_is_named_by_its_path(value, complaint):
    with pytest.raises(ac.InvalidArgument) as caught:
        values.pack(value, "state")
    assert str(caught.value).startswith(complaint)


def test_nesting_works_to_the_limit_and_a_cycle_is_refused():
    deep, cycle = 1, []
    for _ in range(values.MAX_DEPTH):
        deep = [deep]
    cycle.append(cycle)
    assert round_trip(deep) == deep
    for value in ([deep], cycle):
        with pytest.raises(ac.InvalidArgument, match=r"^state\[0\].*nested more than 100 deep"):
            values.pack(value, "state")
