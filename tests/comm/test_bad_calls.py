"""Bad arguments and disagreements raise, change nothing, and let the job go on."""

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays.dtypes import by_name

READ_ONLY = np.broadcast_to(1.0, (4,))
BAD_CALLS = {
    "dtype <U1 are not supported": lambda comm, x: comm.all_reduce(np.array(["a"])),
    "dtype object are not": lambda comm, x: comm.all_gather(np.array([None])),
    "dtype datetime64": lambda comm, x: comm.all_reduce(np.zeros(2, "M8[s]")),
    "got str. Convert": lambda comm, x: comm.all_reduce("x"),
    "got MaskedArray": lambda comm, x: comm.all_reduce(np.ma.array(x)),
    "one of sum, mean, prod, min, max; got 'avg'": lambda comm, x: comm.all_reduce(x, "avg", out=x),
    r"got \['sum'\]": lambda comm, x: comm.all_reduce(x, ["sum"]),
    "have no order": lambda comm, x: comm.all_reduce(x * 1j, "max"),
    r"shape \(4,\).*got shape \(2, 2\)": lambda comm, x: comm.all_reduce(x, out=x.reshape(2, 2)),
    "dtype float64; got .* int64": lambda comm, x: comm.all_reduce(x, out=x.view(np.int64)),
    "dtype float64; got .* uint64": lambda comm, x: comm.all_reduce(
        x.view("u8"), "mean", out=x.view("u8")
    ),
    "read-only": lambda comm, x: comm.all_reduce(READ_ONLY, out=READ_ONLY),
    "out must be .* got list": lambda comm, x: comm.all_reduce(x, out=[0] * 4),
    r"root 7 is not a member; choose one of \(0, 1\)": lambda comm, x: comm.broadcast(x, 7),
    "root must be a whole number": lambda comm, x: comm.broadcast(x, "0"),
    r"x\['a'\] is a set": lambda comm, x: comm.broadcast({"a": {1}}, comm.rank),
    "not a codec": lambda comm, x: comm.all_reduce(x, codec="zip", out=x),
    "op must be one of sum, mean;": lambda comm, x: comm.all_reduce(x, "max", codec="topk"),
    "a codec needs float": lambda comm, x: comm.all_reduce(np.arange(4), codec="topk"),
    "auto, ring, tree, butterfly, .*; got 'star'": lambda comm, x: comm.all_reduce(
        x, algorithm="star"
    ),
    "auto, ring, tree, linear; got 'torus'": lambda comm, x: comm.all_gather(x, algorithm="torus"),
    "torus:dimensions=3; got": lambda comm, x: comm.all_reduce(x, algorithm="torus:2x2"),
    "algorithm must be .* got None": lambda comm, x: comm.reduce(x, 0, algorithm=None),
    r"root 2 is not a member": lambda comm, x: comm.gather(x, 2),
    "needs an axis": lambda comm, x: comm.reduce_scatter(1.5),
    "parts must be a list of 2, .* got 3": lambda comm, x: comm.all_to_all([x, x, x]),
    "parts must be a list of 2, .* got NoneType": lambda comm, x: comm.scatter(None, comm.rank),
    r"x\['a'\]\[1\] must be an array": lambda comm, x: comm.all_reduce({"a": [x, "b"]}),
    r"out\['a'\] must have the same": lambda comm, x: comm.all_reduce({"a": [x]}, out={"a": []}),
    r"out\[0\] must be a writable": lambda comm, x: comm.all_reduce([x], out=[None]),
    "weight goes with": lambda comm, x: comm.all_reduce(x, weight=1),
    "weight must be a number, 0 or more": lambda comm, x: comm.all_reduce(x, "mean", weight=-1),
    "weight must be finite": lambda comm, x: comm.all_reduce(x, "mean", weight=np.inf),
    "weight must be a number": lambda comm, x: comm.all_reduce(x, "mean", weight=10**400),
    "a key of x is a memoryview": lambda comm, x: comm.all_gather_list({memoryview(b"k"): 1}),
    "after must be a list": lambda comm, x: comm.plan(
        {"a": ac.Call("all_gather", x, after=iter("b"))}
    ),
    "takes a dict from names": lambda comm, x: comm.plan([x]),
    "shard must be": lambda comm, x: comm.sync({}, shard=[1]),
}


def bad_arguments(comm, bad_ranks):
    x = np.arange(4.0) + comm.rank
    for text, call in BAD_CALLS.items():
        if comm.rank in bad_ranks:
            with pytest.raises(ac.InvalidArgument, match=text):
                call(comm, x)
        else:
            with pytest.raises(ac.Mismatch, match=f"rank 1 called .* bad argument .*{text}"):
                comm.all_reduce(x, out=x).wait()
        assert x.tolist() == [comm.rank + n for n in range(4)]
        assert comm.all_reduce(x).wait().tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("bad_ranks", [[0, 1], [1]], ids=["on all ranks", "on one rank"])
def test_a_bad_argument_raises_everywhere(jobs, bad_ranks):
    assert len(jobs.run(bad_arguments, 2, bad_ranks)) == 2


def reducing(shape, dtype="float32", *arguments, **options):
    def call(comm, buffers):
        buffers.append(np.ones(shape, by_name(dtype) if dtype == "bfloat16" else dtype))
        return comm.all_reduce(buffers[-1], *arguments, out=buffers[-1], **options)

    return call


DISAGREEMENTS = [
    (reducing(8), reducing(9), "(8,)", "(9,)"),
    (reducing((2, 3)), reducing((3, 2)), "(2, 3)", "(3, 2)"),
    (reducing(8), reducing(3_000_000), "(8,)", "(3000000,)"),
    (reducing(3_000_001), reducing(3_000_000), "(3000001,)", "(3000000,)"),
    (reducing(8), reducing(8, "int32"), "float32", "int32"),
    (reducing(8, "float16"), reducing(8, "bfloat16"), "(float16", "(bfloat16"),
    (reducing(8), reducing(8, "float32", "max"), "sum", "max"),
    (reducing(8, codec="topk:k=1"), reducing(8, codec="topk:k=2"), "k=1", "k=2"),
    (reducing(8), reducing(8, codec="topk:k=2"), "sum)", "codec=topk"),
    (reducing(8), lambda comm, _: comm.broadcast(np.ones(500_000), 2), "all_reduce", "broadcast"),
    (lambda comm, _: comm.barrier(), lambda comm, _: comm.sync({}), "barrier", "sync"),
    (lambda comm, _: comm.broadcast(1, 0), lambda comm, _: comm.broadcast(1, 1), "t=0", "t=1"),
    (
        lambda comm, _: comm.broadcast(np.ones(2), 0),
        lambda comm, _: comm.broadcast(np.ones(3), 0),
        "(2,)",
        "(3,)",
    ),
    (reducing(8, algorithm="ring"), reducing(8), "algorithm=ring", "sum)"),
    (reducing(8, algorithm="ring"), reducing(8, algorithm="tree"), "=ring", "=tree"),
    (reducing(8, "f4", "mean", weight=1), reducing(8, "f4", "mean"), "weighted", ", mean"),
    (
        lambda comm, _: comm.all_reduce({"a": 1}),
        lambda comm, _: comm.all_reduce({"b": 1}),
        "'a'",
        "'b'",
    ),
    (lambda comm, _: comm.gather(1, 0), lambda comm, _: comm.gather(1.0, 0), "int64", "float64"),
    (lambda comm, _: comm.reduce(1, 0), lambda comm, _: comm.reduce(1, 1), "root=0", "root=1"),
    (
        lambda comm, _: comm.all_to_all([np.ones(9)] * 3),
        lambda comm, _: comm.all_gather_list("x" * 999),
        "all_to_all",
        "all_gather_list",
    ),
    (reducing(2), lambda comm, _: comm.all_gather(np.ones(2, "f4")), "all_reduce", "all_gather"),
]


def disagree(comm):
    for most, odd_one, most_text, odd_text in DISAGREEMENTS:
        buffers = []
        with pytest.raises(ac.Mismatch) as caught:
            (odd_one if comm.rank == 2 else most)(comm, buffers).wait()
        first_side, second_side = str(caught.value).split(", but ")
        assert first_side.startswith("ranks 0, 1 called")
        assert most_text in first_side
        assert second_side.startswith("rank 2 called")
        assert odd_text in second_side
        assert all((buffer == 1).all() for buffer in buffers)
        assert comm.all_reduce(np.full(3, comm.rank + 1)).wait().tolist() == [6, 6, 6]


def goes_on_after_a_refusal(comm):
    x = np.broadcast_to(1.0, (1 << 50,) if comm.rank else (2,))
    with pytest.raises(MemoryError if comm.rank else ac.Mismatch):
        comm.all_reduce(x).wait()
    with pytest.raises(ac.Mismatch):
        comm.all_reduce(np.ones(4 + comm.rank), codec="topk:k=4", key="w").wait()
    return comm.all_reduce(np.ones(4), codec="topk:k=4", key="w").wait().tolist()


def test_a_call_that_did_not_commit_leaves_no_trace(jobs):
    assert jobs.run(goes_on_after_a_refusal, 2) == {0: [2] * 4, 1: [2] * 4}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_that_disagree_all_raise_naming_both_sides(jobs, transport):
    assert len(jobs.run(disagree, 3, transport=transport)) == 3


def test_a_key_belongs_to_one_tensor_and_shared_buffers_are_checked():
    with ac.connect() as comm:
        comm.all_reduce(np.ones(4), codec="topk", key="w").wait()
        with pytest.raises(ac.InvalidArgument, match=r"key 'w' holds .* \(4,\)"):
            comm.all_reduce(np.ones(5), codec="topk", key="w")
        with pytest.raises(ac.InvalidArgument, match="each length in shape"):
            comm.shared_empty((2, -1))
        with pytest.raises(ac.InvalidArgument, match="dtype object"):
            comm.shared_empty(2, object)
        with pytest.raises(ac.ActorcommError, match="cannot allocate"):
            comm.shared_empty(1 << 62)
        assert comm.shared_empty(2, "bfloat16").dtype.name == "bfloat16"
        assert comm.shared_empty((0, 3), "int8").shape == (0, 3)
