"""What `--device cuda` needs, and what its figures mean."""

import dataclasses

from actorcomm.arrays.devices import count_gpus, load_cupy
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.gpus import describe_sharing
from actorcomm.errors import InvalidArgument, Unavailable
from actorcomm.transports.nccl import load_binding

TARGET = 0.9  # of bare NCCL's speed
TARGET_FROM_BYTES = 25 << 20


def place_on_gpus(placement: Placement, only: str, algorithms: str | None) -> Placement:
    objections = {
        "times only the all-reduce; run `actorcomm bench all-reduce`": only != "all-reduce",
        "leaves the algorithm to NCCL; drop --algorithms": algorithms is not None,
        "times NCCL; drop --transport": placement.transport not in ("auto", "nccl"),
        "runs on one node, as NCCL would see only one; drop --nodes": len(placement.sites) > 1,
        "needs 2 ranks, which may share a GPU; raise --ranks": placement.ranks < 2,
    }
    for objection, applies in objections.items():
        if applies:
            raise InvalidArgument(f"--device cuda {objection}")
    load_cupy()
    if not (gpus := count_gpus()):
        raise Unavailable("--device cuda needs a GPU, and CuPy sees none; run `actorcomm doctor`")
    load_binding()
    return dataclasses.replace(placement, gpus=min(gpus, placement.ranks))


def caveat_for(placement: Placement) -> str | None:
    sharing = describe_sharing(placement.ranks, placement.gpus) if placement.gpus else None
    return sharing and (
        f"{sharing}. Ranks on one GPU take turns on it. So these times say nothing of the links "
        "between GPUs, and the slow transfer hides part of what we add to NCCL."
    )
