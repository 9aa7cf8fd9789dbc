import pytest
import torch

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate
from actorcomm.torch import parallel
from tests.torch.parallel.forms import close, noise

SIZES = {"even": [2, 2, 2], "as array_split": [1, 1, 0], "uneven": [2, 0, 3], "empty": [0, 0, 0]}


def cases(sizes):
    """Each rank's length, the call, and what all ranks get by one process's reckoning."""
    total, dim = sum(sizes), {"dim": -1, "sizes": sizes}
    return {
        "all_reduce_forward": ([total] * 3, {}, lambda xs: [sum(xs)]),
        "all_reduce_backward": ([total], {}, lambda xs: xs * 3),
        "split": ([total], dim, lambda xs: xs[0].split(sizes, 1)),
        "join": (sizes, dim, lambda xs: [torch.cat(xs, 1)]),
        "all_gather": (sizes, dim, lambda xs: [torch.cat(xs, 1)] * 3),
        "reduce_scatter": ([total] * 3, dim, lambda xs: sum(xs).split(sizes, 1)),
        "all_to_all": (
            [total] * 3,
            dim,
            lambda xs: [torch.cat([x.split(sizes, 1)[n] for x in xs], 1) for n in range(3)],
        ),
    }


@pytest.mark.parametrize("kind", SIZES)
def test_each_collective_and_its_backward_equal_one_process(kind):
    """A list of one stands for a shared tensor."""

    def run(comm):
        over = comm if kind == "uneven" else parallel.Mesh(comm, tensor=3).tensor
        for name, (lengths, options, reckon) in cases(SIZES[kind]).items():
            xs = [noise(n, length, 2).T.requires_grad_() for n, length in enumerate(lengths)]
            ys = reckon(xs)
            sum((y * noise(9 + n, *y.shape)).sum() for n, y in enumerate(ys)).backward()
            theirs, place = xs[comm.rank % len(xs)], comm.rank % len(ys)
            x = theirs.detach().requires_grad_()
            y = getattr(parallel, name)(x, over, **options)
            close(y, ys[place])
            if name != "all_reduce_backward":
                y.mul_(1)  # A result is the caller's to change.
            (y * noise(9 + place, *y.shape)).sum().backward()
            close(x.grad, theirs.grad)

    simulate(run, 3)


def test_edges_of_shape_and_type():
    def run(comm):
        x = torch.tensor(comm.rank + 1.0, dtype=torch.bfloat16, requires_grad=True)
        close(parallel.all_reduce_forward(x, comm).relu_(), x.new_tensor(6))
        assert parallel.all_reduce_forward(x.new_zeros(3, 0, 5), comm).shape == (3, 0, 5)
        close(parallel.join(parallel.split(torch.arange(7), comm), comm, sizes=7), torch.arange(7))

        rows = torch.full((comm.rank * 3, 1), float(comm.rank), requires_grad=True)
        got = parallel.all_to_all(rows, comm, received=[0, 1, 2])
        assert got[:, 0].tolist() == [1, 2, 2]
        [slope] = torch.autograd.grad(got.pow(3).sum(), rows, create_graph=True)
        close(torch.autograd.grad(slope.sum(), rows)[0], 18 * rows / 3)

        with pytest.raises(ac.Mismatch, match=r"\(0, 1\), \(3, 1\), \(6, 1\).*sizes"):
            parallel.join(rows, comm)
        with pytest.raises(ac.Mismatch, match="float64"):
            parallel.join(torch.ones(1, dtype=float if comm.rank else None), comm)
        for words, (*arguments, sizes) in {
            "must add up to 4": (torch.ones(4), comm, 0, [1, 1, 1]),
            "each of 3 ranks": (torch.ones(4), comm, 0, [2, 2]),
            "dim must be": (torch.ones(4), comm, 1, None),
            "such as mesh.tensor": (torch.ones(4), parallel.Mesh(comm, tensor=3), None),
            "torch tensor": ([1.0], comm, None),
        }.items():
            with pytest.raises(ac.InvalidArgument, match=words):
                parallel.split(*arguments, sizes=sizes)

    simulate(run, 3)


def test_a_sum_over_a_communicator_does_not_shrink_until_a_sync():
    def run(comm):
        comm.barrier().wait()
        if comm.rank == 1:
            inject(Kill(1))
        with pytest.raises(ac.MembershipChanged, match="rank 1 was killed"):
            parallel.all_reduce_forward(torch.ones(()), comm)
        comm.sync().wait()
        return parallel.all_reduce_forward(torch.ones(()), comm).item()

    assert simulate(run, 3, on_failure="shrink").values == {0: 2, 2: 2}


def test_filler_has_the_shape_of_the_result():
    def run(comm):
        mesh = parallel.Mesh(comm, tensor=3)
        comm.barrier().wait()
        if comm.rank == 1:
            inject(Kill(1))
        with mesh._guarding():
            for sizes in SIZES.values():
                for name, (lengths, options, reckon) in cases(sizes).items():
                    xs = [torch.ones(2, length, requires_grad=True) for length in lengths]
                    y = getattr(parallel, name)(xs[comm.rank % len(xs)], mesh.tensor, **options)
                    assert y.shape == (ys := reckon(xs))[comm.rank % len(ys)].shape
                    y.sum().backward()
        return mesh._is_void

    assert simulate(run, 3).values == {0: True, 2: True}
