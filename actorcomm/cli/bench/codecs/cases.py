"""The work of each case, for us and for its rival. All of it is on one float32 matrix."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.compression import Quantize, TopK
from actorcomm.rank.communicator import Communicator

FRACTION, RANK, BITS = 0.01, 2, 8
LONGEST_RELEASE_S = 30


class Turn(NamedTuple):
    call: Callable[[], Any]
    is_right: Callable[[Any], bool]  # of the last call's value


def matrix(nbytes: int, seed: int) -> Array:
    side = math.isqrt(nbytes // 4)
    return np.random.default_rng(seed).standard_normal((side, side), np.float32)


def top_k(comm: Communicator, x: Array, is_ours: bool) -> Turn:
    flat, count = x.reshape(-1), round(FRACTION * x.size)
    largest = np.sort(np.abs(flat))[-count:]

    def is_right(indices: Any) -> bool:
        return np.array_equal(np.sort(np.abs(flat[np.unique(indices)])), largest)

    if is_ours:
        return Turn(lambda: TopK(k=count).encode(flat)[0], is_right)
    import torch

    magnitudes = torch.from_numpy(np.abs(flat))  # It gets these for nothing.
    return Turn(lambda: torch.topk(magnitudes, count, sorted=False).indices.numpy(), is_right)


def round_trip(comm: Communicator, x: Array, is_ours: bool) -> Turn:
    flat, codec = x.reshape(-1), Quantize(bits=BITS)
    out, half_step = np.ones_like(flat), np.abs(flat).max() / (2**BITS - 2)

    def is_right(_: None) -> bool:
        return bool(np.abs(out - flat).max() <= 1.001 * half_step)

    if is_ours:
        return Turn(lambda: codec.decode(codec.encode(flat), out), is_right)
    return Turn(lambda: np.copyto(out, flat), is_right)


def power_sgd(comm: Communicator, x: Array, is_ours: bool) -> Turn:
    """In place, with error feedback. The inputs share their factors, so the mean is exact."""
    left, right = np.random.default_rng(0).standard_normal((2, RANK, len(x)), np.float32)
    weights = np.arange(1, 1 + RANK * comm.size, dtype=np.float32).reshape(comm.size, RANK, 1)
    own, mean = (left * weights[comm.index]).T @ right, (left * weights.mean(axis=0)).T @ right

    def is_right(_: object) -> bool:
        return bool(np.linalg.norm(own - mean) <= 1e-3 * np.linalg.norm(mean))

    if is_ours:
        codec = f"powersgd:rank={RANK}"
        return Turn(
            lambda: comm.all_reduce(own, "mean", out=own, codec=codec, key="m").wait(), is_right
        )
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hook

    state = hook.PowerSGDState(None, RANK, start_powerSGD_iter=2)
    state.iter, bucket = state.start_powerSGD_iter, Bucket(torch.from_numpy(own))
    return Turn(lambda: hook.powerSGD_hook(state, bucket).wait(), is_right)


@contextlib.contextmanager
def group_for_the_hook(comm: Communicator, store: str) -> Iterator[None]:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=comm.rank, world_size=comm.size)
    holders = sys.getrefcount(dist.group.WORLD)
    yield
    # The hook's callbacks hold the group, and one of its own threads drops them, late. If that
    # were the last reference, the thread would join itself, which aborts the process.
    deadline = time.monotonic() + LONGEST_RELEASE_S
    while sys.getrefcount(dist.group.WORLD) > holders and time.monotonic() < deadline:
        time.sleep(0.001)
    dist.destroy_process_group()


class Bucket(NamedTuple):
    """What DDP hands to a hook. Python cannot make one of its own type."""

    gradient: Any

    def buffer(self) -> Any:
        return self.gradient.view(-1)

    def gradients(self) -> list[Any]:
        return [self.gradient]

    def index(self) -> int:  # type: ignore[override]
        return 0

    def is_last(self) -> bool:
        return True


class Case(NamedTuple):
    rival: str
    target: float  # its time over ours
    prepare: Callable[[Communicator, Array, bool], Turn]
    needs_torch: bool = True
    is_collective: bool = False


CASES = {
    f"top-k of {FRACTION:.0%}": Case("torch.topk", 3, top_k),
    f"{BITS}-bit encode and decode": Case("one copy", 1 / 3, round_trip, needs_torch=False),
    f"PowerSGD of rank {RANK}": Case("torch's hook", 1, power_sgd, is_collective=True),
}
