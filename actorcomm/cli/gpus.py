"""How the ranks of a benchmark or a check, all on this machine, get their GPUs and share them."""

import os

from actorcomm.errors import count_of


def take_gpu(ranks: int, gpus: int) -> int:
    """The number of this rank's GPU. Call it before NCCL loads, which reads its settings once."""
    rank = int(os.environ["ACTORCOMM_RANK"])
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # It would listen on a network otherwise.
    if ranks > gpus and not _nccl_shares_gpus():
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"actorcomm-rank-{rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
    return rank % gpus


def describe_sharing(ranks: int, gpus: int) -> str | None:
    """What `take_gpu` does about ranks that outnumber the GPUs, if they do."""
    if ranks <= gpus:
        return None
    crowd = f"{ranks} ranks share {count_of(gpus, 'GPU')}"
    if _nccl_shares_gpus():
        return f"{crowd}, as NCCL_MULTI_RANK_GPU_ENABLE=1 allows"
    return (
        f"{crowd}, so each got its own NCCL_HOSTID, with NCCL_SOCKET_IFNAME=lo and "
        "NCCL_IB_DISABLE=1, and NCCL sends through sockets on loopback"
    )


def _nccl_shares_gpus() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
