"""CUDA tensors take the engine's way over NCCL. This runs on the double."""

import torch
import torch.distributed as dist

from actorcomm.comm.operation import Operation
from actorcomm.torch.distributed.delivery import delivering
from tests.torch.distributed.forks import OURS, fork_ranks, world


def make_calls(rank, size):
    import cupy

    from tests.doubles import torch_cuda

    torch_cuda.install()
    dist.distributed_c10d.has_torch_function = lambda _: False  # Real ones are no subclass.
    torch.cuda.get_device_capability = lambda device: (9, 0)
    with world(OURS, rank, size):
        comm, other = dist.group.WORLD.comm, 1 - rank
        for dtype in (torch.float32, torch.bfloat16):
            with torch.cuda.stream(torch.cuda.Stream(comm.device)):
                own = (torch.arange(4) + 10 * rank).to(dtype)
                x, total, sent, dealt, letter = (own.to(comm.device) for _ in range(5))
                rows, part = (torch.zeros(n, dtype=dtype).to(comm.device) for n in (8, 2))
                turned = own.view(2, 2).to(comm.device).T
                works = [
                    dist.all_reduce(total, async_op=True),
                    dist.all_reduce(turned, dist.ReduceOp.MAX, async_op=True),
                    dist.broadcast(sent, 1, async_op=True),
                    dist.all_gather_single(rows, x, async_op=True),
                    dist.reduce_scatter(part, [x[:2], x[2:]], async_op=True),
                    dist.all_to_all_single(dealt, x, async_op=True),
                    dist.isend(x, other),
                    dist.irecv(letter, other),
                ]
                for work in works:
                    work.wait()
            both = [[0, 1, 2, 3], [10, 11, 12, 13]]
            got = [each.cpu().tolist() for each in (total, turned, sent, rows, part, dealt, letter)]
            assert got == [
                [10, 12, 14, 16],
                [[10, 12], [11, 13]],
                both[1],
                both[0] + both[1],
                [[10, 12], [14, 16]][rank],
                [[0, 1, 10, 11], [2, 3, 12, 13]][rank],
                both[other],
            ]
        own_stream = cupy.cuda.Stream(non_blocking=True).use()
        delivering(Operation("done", None, (rank,), 0, ""), lambda _: None).wait()
        assert cupy.cuda.get_current_stream() == own_stream

        def again(done):
            dist.all_reduce(doubled := done.value()[0] + done.value()[0])
            return doubled.tolist(), torch.cuda.current_device()

        x = torch.tensor([1 + rank]).to(comm.device)
        future = dist.all_reduce(x, async_op=True).get_future().then(again)
        assert future.wait() == ([12], rank)
        return comm.device, comm.stats().to_host.bytes


def call_on_forks():
    return fork_ranks(make_calls, 2)


def test_they_never_cross_to_the_host(jobs, doubled):
    results = jobs.run(call_on_forks, 1, environment=doubled(2))
    assert results == {0: [("cuda:0", 0), ("cuda:1", 0)]}
