"""torch tensors, and objects with the DLPack or the buffer protocol."""

import array

import numpy as np
import pytest
import torch

import actorcomm as ac
from actorcomm.arrays.layout import as_array

DTYPES = [torch.bool, torch.int16, torch.uint8, torch.float16, torch.bfloat16, torch.complex64]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tensor_is_viewed_without_a_copy(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(dtype).T
    view = as_array(tensor, "x")
    assert (view.ctypes.data, view.dtype.name) == (tensor.data_ptr(), str(dtype)[6:])
    assert view.astype(complex).tolist() == tensor.to(torch.complex128).tolist()


def test_other_objects_are_viewed_without_a_copy():
    numbers, doubles = np.arange(6.0).reshape(2, 3), array.array("d", [1, 2])
    assert np.shares_memory(as_array(OnlyDLPack(numbers), "x"), numbers)
    assert np.shares_memory(as_array(memoryview(numbers), "x"), numbers)
    assert as_array(doubles, "x").ctypes.data == doubles.buffer_info()[0]


@pytest.mark.parametrize(
    "tensor",
    [torch.ones(2, device="meta"), torch.eye(2).to_sparse(), torch.ones(2).to(torch.float8_e5m2)],
    ids=["another device", "sparse", "float8"],
)
def test_a_tensor_that_numpy_cannot_view_is_refused(tensor):
    with pytest.raises(ac.InvalidArgument, match="x is a Tensor that numpy and CuPy cannot view"):
        as_array(tensor, "x")


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def with_tensors(comm):
    me = comm.rank
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        both = torch.arange(24).reshape(2, 3, 4).to(dtype).transpose(1, 2)
        x, total = both[me], both.sum(0)
        same(comm.all_reduce(x).wait(), total)
        same(comm.all_reduce({"a": [x]}).wait(), {"a": [total]})
        same(comm.reduce(x, 1).wait(), total if me else None)
        same(comm.reduce_scatter(x).wait(), total[2 * me : 2 * me + 2])
        same(comm.all_gather(x).wait(), both)
        same(comm.all_gather_list(x[me:]).wait(), [both[0], both[1, 1:]])
        same(comm.gather(x, 0).wait(), None if me else both)
        same(comm.broadcast(x if me else None, 1).wait(), both[1])
        same(comm.scatter(both, 0).wait(), x)
        same(comm.all_to_all([x[0], x[1]]).wait(), [both[0, me], both[1, me]])
        comm.send({"x": x}, 1 - me).wait()
        same(comm.recv().wait(), {"x": both[1 - me]})
        for out in (x.clone(), x.contiguous()):
            assert comm.all_reduce(out, out=out).wait() is out
            same(out, total)

    weights = torch.nn.Parameter(torch.full((3,), me + 1.0))
    assert comm.all_reduce(weights, "mean", out=weights).wait() is weights
    same(comm.sync({"w": weights * (me + 1)}).wait()["w"].detach(), torch.full((3,), 1.5))
    same(comm.all_reduce(torch.tensor(1j).conj()).wait(), torch.tensor(complex(0, -2)))
    with pytest.raises(ac.InvalidArgument, match="lazy conjugate"):
        comm.all_reduce(torch.tensor(1j), out=torch.tensor(1j).conj())

    doubles, numbers = array.array("d", [me, 10]), np.arange(3) + me
    assert comm.all_reduce(doubles, out=doubles).wait() is doubles
    assert doubles.tolist() == comm.broadcast(doubles, 0).wait().tolist() == [1, 20]
    assert comm.all_gather(OnlyDLPack(numbers)).wait().tolist() == [[0, 1, 2], [1, 2, 3]]


def test_results_are_of_their_inputs_kind(jobs):
    assert len(jobs.run(with_tensors, 2)) == 2
