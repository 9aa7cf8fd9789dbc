"""Every call gives on our backend what it gives on Gloo."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

import actorcomm as ac
from actorcomm.torch.distributed import BackendError
from tests.torch.distributed.forks import OURS, fork_ranks, world

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.complex64)
BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


def data(shape, dtype=torch.float32, salt=0, rank=None):
    """Small whole numbers, whose sums and products are exact in any order."""
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    form = (1 + dtype.is_complex, *shape)
    values = torch.randint(-5 * dtype.is_signed, 6, form, generator=generator, dtype=torch.int8)
    if dtype.is_complex:
        return torch.complex(*values.float())
    return values[0] > 1 if dtype is torch.bool else values[0].to(dtype, copy=True)


def ops_for(dtype):
    if dtype.is_complex:
        return (ReduceOp.SUM,)
    usual = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)
    return (*usual, ReduceOp.AVG) if dtype.is_floating_point else (*usual, *BITWISE)


class Calls:
    """Each method makes one call in the group, and returns its outputs."""

    def __init__(self, group, dtype, shape, is_async):
        self.group, self.dtype, self.shape, self.is_async = group, dtype, shape, is_async
        self.size, self.place = dist.get_world_size(group), dist.get_rank(group)
        self.ranks = dist.get_process_group_ranks(group)
        self.root, self.is_root = self.ranks[-1], self.place == self.size - 1

    def one(self, salt=0, rows=1):
        return data((rows * self.shape[0], *self.shape[1:]), self.dtype, salt)

    def each(self, salt):
        return [self.one(salt + place) for place in range(self.size)]

    def call(self, function, *arguments, **options):
        work = function(*arguments, **options, group=self.group, async_op=self.is_async)
        if self.is_async:
            work.wait()

    def all_reduce(self, op):
        self.call(dist.all_reduce, x := self.one(), op)
        return x

    def all_reduce_coalesced(self, op):
        self.call(dist.all_reduce_coalesced, xs := [self.one(), self.one(1, rows=2)], op)
        return xs

    def reduce(self, op):
        self.call(dist.reduce, x := self.one(), self.root, op)
        return x if self.is_root else None  # Gloo leaves partial sums on the others.

    def reduce_scatter(self, op):
        self.call(dist.reduce_scatter, out := self.one(), parts := self.each(1), op)
        return out, parts

    def reduce_scatter_single(self, op):
        self.call(dist.reduce_scatter_single, out := self.one(), x := self.one(1, self.size), op)
        return out, x

    def broadcast(self):
        self.call(dist.broadcast, x := self.one(), self.root)
        return x

    def all_gather(self):
        self.call(dist.all_gather, outs := self.each(1), self.one())
        return outs

    def all_gather_single(self):
        self.call(dist.all_gather_single, out := self.one(1, self.size), self.one())
        return out

    def all_gather_coalesced(self):
        outs = [[self.one(1), self.one(1, rows=2)] for _ in self.ranks]
        self.call(dist.all_gather_coalesced, outs, [self.one(2), self.one(3, rows=2)])
        return outs

    def gather(self):
        outs = self.each(1) if self.is_root else None
        self.call(dist.gather, self.one(), outs, self.root)
        return outs

    def scatter(self):
        self.call(
            dist.scatter, out := self.one(), self.each(1) if self.is_root else None, self.root
        )
        return out

    def all_to_all(self):
        self.call(dist.all_to_all, outs := self.each(0), self.each(4))
        return outs

    def all_to_all_single(self):
        self.call(dist.all_to_all_single, out := self.one(0, self.size), self.one(1, self.size))
        return out

    def all_to_all_uneven(self):
        places, rows = range(self.size), self.shape[0]
        given = [(2 * self.place + to) % 3 for to in places]
        taken = [(2 * source + self.place) % 3 for source in places]
        out, x = self.one(0, sum(taken)), self.one(1, sum(given))
        self.call(dist.all_to_all_single, out, x, *([rows * n for n in s] for s in (taken, given)))
        return out

    def ring(self):
        right, left = self.ranks[(self.place + 1) % self.size], self.ranks[self.place - 1]
        outs = [self.one(5), self.one(6)]
        operations = [
            dist.P2POp(dist.isend, self.one(tag), right, self.group, tag) for tag in (0, 1)
        ]
        operations += [dist.P2POp(dist.irecv, outs[tag], left, self.group, tag) for tag in (1, 0)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return outs

    def all(self, turn):
        """Gloo takes milliseconds for a call, so the other reductions take the ops in turns."""
        ops = ops_for(self.dtype)
        yield from ((f"all_reduce {op}", partial(self.all_reduce, op)) for op in ops)
        others = (self.all_reduce_coalesced, self.reduce)
        others += (self.reduce_scatter, self.reduce_scatter_single)
        for number, method in enumerate(others):
            op = ops[(turn + number) % len(ops)]
            yield f"{method.__name__} {op}", partial(method, op)
        moves = """broadcast all_gather all_gather_single all_gather_coalesced gather scatter
            all_to_all all_to_all_single all_to_all_uneven ring"""
        yield from ((name, getattr(self, name)) for name in moves.split())


def objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    own, gathered, at_root = {"rank": rank, "text": "é" * 999 * rank}, [None] * size, [None] * size
    spread, part, letter = [own, rank], [None], [None]
    dist.all_gather_object(gathered, own)
    dist.gather_object(own, at_root if rank == 1 else None, 1)
    dist.broadcast_object_list(spread, 2)
    dist.scatter_object_list(part, gathered[::-1], 1)
    if rank == 2:
        dist.send_object_list([own], 0)
    if rank == 0:
        dist.recv_object_list(letter, 2)
    return repr((gathered, at_root, spread, part, letter))


def any_source(group):
    """It names the sender by its rank in the job, and a tag keeps its order."""
    first, *others = dist.get_process_group_ranks(group)
    if dist.get_rank() != first:
        for salt in (0, 1):
            dist.send(data((3,), salt=salt), first, group, tag=7)
        return None
    got = {rank: [] for rank in others}
    for _ in range(2 * len(others)):
        got[dist.recv(x := torch.empty(3), group=group, tag=7)].append(x)
    return got


def functional_calls():
    group, x = dist.group.WORLD, data((6, 2))
    results = [
        functional.all_reduce(x, "max", group),
        functional.broadcast(x, 1, group),
        functional.all_gather_single(x, 1, group),
        functional.reduce_scatter_single(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        functional.permute_tensor(x.flatten(), [1, 2, 0], group),
        *functional.all_reduce_coalesced([x, x[:1] + 1], "sum", group),
        *functional.all_gather_single_coalesced([x, x[:1] + 1], group),
        *functional.reduce_scatter_single_coalesced([x, x[:3] + 1], "sum", [0, 0], group),
    ]
    return [result + 0 for result in results]


def gradients():
    x = data((3, 2)).requires_grad_()
    (differentiable.all_reduce(x * x) * data((3, 2), salt=1)).sum().backward()
    return x.grad


def coalescing(**options):
    xs, outs = [data((2,)), data((5,), salt=1)], [torch.empty(6), torch.empty(15)]
    with _coalescing_manager(async_ops=True, **options) as manager:
        for x in xs:
            dist.all_reduce(x)
    manager.wait()
    with _coalescing_manager(**options):
        for out, x in zip(outs, xs, strict=True):
            dist.all_gather_single(out, x)
    return xs, outs


def awkward_tensors():
    turned, scalar, empty = data((4, 5)).T, torch.tensor(dist.get_rank()), torch.empty(0, 3)
    leaf, sparse = data((3,)).requires_grad_(), data((4, 3)).relu().to_sparse()
    with torch.inference_mode():
        dist.all_reduce(inferred := data((300_000,)))
    for tensor in (turned, scalar, empty, leaf, sparse):
        dist.all_reduce(tensor)
    assert sparse.is_sparse
    whole = data((6,))
    dist.all_gather_single(whole, whole.chunk(3)[dist.get_rank()])  # as FSDP does
    dist.broadcast(resized := data((4,)), 1)
    resized.resize_(1000)
    return turned, scalar, empty, leaf.detach(), sparse.to_dense(), inferred, whole, resized[:4]


def short_forms():
    group, xs = dist.group.WORLD, [data((3,), salt=salt) for salt in range(5)]
    rows, part = [torch.empty(3) for _ in range(3)], torch.empty(3)
    group.allreduce(xs[0]).wait()
    group.allreduce([xs[1]], ReduceOp.MAX).wait()
    group.allreduce(xs[2], op=ReduceOp.MIN).wait()
    group.broadcast(xs[3], 2).wait()
    group.allgather(rows, xs[4]).wait()
    group.scatter(part, rows if group.rank() == 1 else [], 1).wait()
    group.barrier().wait()
    return xs, rows, part


def futures():
    """Many at once, one with a callback that makes another call and waits for it."""
    xs = [data((size,), salt=salt) for salt, size in enumerate([1, 400_000, 7, 7, 2000])]
    works = [dist.all_reduce(x, async_op=True) for x in xs]
    values = torch.futures.wait_all([work.get_future() for work in works])
    assert all(work.wait() and work.is_completed() for work in works)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    chained = dist.all_reduce(data((400_000,)), async_op=True).get_future().then(again).wait()
    return values, works[0].result(), chained


def mesh_groups():
    mesh = dist.init_device_mesh("cpu", (1, 3), mesh_dim_names=("one", "all"))
    xs = [data((2,)), data((2,))]
    for x, name in zip(xs, mesh.mesh_dim_names, strict=True):
        dist.all_reduce(x, group=mesh.get_group(name))
    return xs


def twins():
    """Groups of the same ranks have their own orders."""
    groups, xs = [dist.new_group(), dist.new_group()], [data((3,)), data((3,), salt=1)]
    order = [0, 1] if dist.get_rank() else [1, 0]
    for work in [dist.all_reduce(xs[each], group=groups[each], async_op=True) for each in order]:
        work.wait()
    dist.destroy_process_group(groups[0])
    dist.all_reduce(xs[0], group=dist.new_group())
    return xs


def make_calls(backend):
    """Gloo's gaps are left out of its results."""
    everyone, backwards = dist.group.WORLD, dist.new_group([2, 0], sort_ranks=False)
    plans = [(everyone, dtype, (2, 3), False) for dtype in DTYPES]
    plans.append((everyone, torch.float32, (3, 90_001), True))
    results = {}
    if dist.get_rank() != 1:
        plans.append((backwards, torch.int32, (5,), True))
        results["any source in a group"] = any_source(backwards)
    for number, plan in enumerate(plans):
        for name, call in Calls(*plan).all(number):
            try:
                results[f"{name} {plan[1]} {number}"] = call()
            except RuntimeError:
                if backend == OURS:
                    raise
    others = [objects, functional_calls, gradients, coalescing, awkward_tensors, short_forms]
    others += [futures, mesh_groups, twins]
    results["any source"] = any_source(everyone)
    return results | {call.__name__: call() for call in others}


def beyond_gloo():
    """Against sums that this rank works out alone."""
    rank, every = dist.get_rank(), lambda *form: [data(*form, rank=each) for each in range(3)]
    check = partial(torch.testing.assert_close, rtol=0, atol=0)

    dist.all_reduce(x := data((9,), torch.int16), ReduceOp.AVG)
    check(x, sum(every((9,), torch.int16)).div(3, rounding_mode="trunc"))
    dist.all_reduce(x := data((9,), torch.bfloat16), dist._make_nccl_premul_sum(0.5))
    check(x, sum(every((9,), torch.bfloat16)) / 2)
    dist.broadcast(x := data((9,)).to(torch.float8_e5m2), 1)
    check(x.float(), every((9,))[1])

    base = data((4, 6))
    dist.all_reduce(base[:, ::2])
    check(base[:, ::2], sum(every((4, 6)))[:, ::2])
    check(base[:, 1::2], data((4, 6))[:, 1::2])
    dist.all_gather(list((columns := torch.empty(4, 3)).T), data((4,)))
    check(columns, torch.stack(every((4,)), 1))
    dist.reduce(x := data((4,)), 0)
    check(x, data((4,)) if rank else sum(every((4,))))

    dist.all_gather(rows := [torch.empty(each) for each in range(3)], data((rank,)))
    check(rows, [data((each,), rank=each) for each in range(3)])
    dist.reduce_scatter(x := torch.empty(rank + 1), list(data((6,)).split([1, 2, 3])))
    check(x, sum(every((6,))).split([1, 2, 3])[rank])
    rows = [torch.empty(each + rank) for each in range(3)]
    dist.all_to_all(rows, [data((rank + to,), salt=to) for to in range(3)])
    check(rows, [data((each + rank,), salt=rank, rank=each) for each in range(3)])
    check(coalescing(device=torch.device("cpu")), coalescing())

    # The result is there without a wait, once a later call has ended.
    dist.all_gather_single(out := torch.empty(3, 500_000), data((500_000,)), async_op=True)
    dist.barrier()
    check(out, torch.stack(every((500_000,))))
    dist.all_reduce(x := functional.all_reduce(data((4,)), "sum", dist.group.WORLD))
    check(x + 0, 3 * sum(every((4,))))


def bad_calls():
    """A rank whose own call was fine raises too, and the group goes on."""
    rank, x = dist.get_rank(), torch.ones(3)
    refused = {
        "BAND has no meaning for float32": lambda: dist.all_reduce(x, ReduceOp.BAND),
        "AVG has no meaning for bool": lambda: dist.all_reduce(x > 0, ReduceOp.AVG),
        "cannot be reduced": lambda: dist.all_reduce(x.to(torch.float8_e5m2)),
        "must have 9 elements": lambda: dist.all_gather_single(torch.ones(8), x),
        "one for each rank": lambda: dist.all_gather([x], x),
        "cannot be split evenly": lambda: dist.all_to_all_single(x, torch.ones(4)),
        "has the ranks 0 to 2": lambda: dist.broadcast(x, group_src=3),
        "only all_reduce takes a sparse": lambda: dist.broadcast(x.to_sparse(), 0),
        "cannot view": lambda: dist.all_reduce(x.to("meta")),
    }
    for text, call in refused.items():
        with pytest.raises(ac.InvalidArgument if rank == 1 else BackendError, match=text):
            call() if rank == 1 else dist.all_reduce(x)
    with pytest.raises(RuntimeError, match=r"float32 \(3,\).*float32 \(4,\)") as caught:
        dist.all_reduce(torch.ones(3 + (rank == 2)))
    assert isinstance(caught.value.__cause__, ac.Mismatch)
    for sent, room, text in [
        (x, torch.ones(2), "sent 3 elements of float32, .* has 2 of float32"),
        (x, x.int(), "of float32, .* of int32"),
        (x.half(), x.bfloat16(), "of float16, .* of bfloat16"),
    ]:
        dist.send(sent, (rank + 1) % 3)
        with pytest.raises(BackendError, match=text):
            dist.recv(room)
    for op in (ReduceOp.PRODUCT, ReduceOp.MAX):
        with pytest.raises(ValueError, match="complex"):
            dist.all_reduce(x * 1j, op)
    with pytest.raises(BackendError, match="rank 0 sent 3 elements"):
        dist.scatter(torch.ones(2), None if rank else [x] * 3)
    with pytest.raises(ac.InvalidArgument, match="give them to the first"):
        dist.new_group(pg_options={})
    dist.destroy_process_group(group := dist.new_group())
    with pytest.raises(ac.InvalidArgument, match="has been destroyed"):
        group.allreduce(x)
    dist.all_reduce(x)
    assert x.tolist() == [3, 3, 3]


def compare(rank, size):
    warnings.simplefilter("ignore", FutureWarning)  # torch has deprecated some of these calls.
    with world("gloo", rank, size):
        expected = make_calls("gloo")
    for transport in ("auto", "tcp"):
        with world(OURS, rank, size, pg_options={"transport": transport}):
            results = make_calls(OURS)
            beyond_gloo()
            bad_calls()
        for name, theirs in expected.items():
            if isinstance(theirs, str):
                assert results[name] == theirs
            else:  # Gloo's mean is rounded twice.
                exact = {} if "AVG" in name else {"rtol": 0, "atol": 0}
                torch.testing.assert_close(
                    results[name], theirs, **exact, msg=f"{name} {{}}".format
                )
    return len(expected), sorted(results.keys() - expected.keys())


def compare_on_forks():
    import torch._dynamo  # noqa: F401 (Each rank would, for the functional collectives.)

    return fork_ranks(compare, 3)


def test_every_call_gives_what_it_gives_on_gloo(jobs):
    for compared, gaps in jobs.run(compare_on_forks, 1)[0]:
        assert compared > 200
        assert gaps == ["gather torch.complex64 9"]
