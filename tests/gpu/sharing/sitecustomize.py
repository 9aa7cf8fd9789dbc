"""Lets ranks share the GPUs that there are. Python runs it at the start of each process."""

import os

if rank := os.environ.get("ACTORCOMM_RANK"):
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        # NCCL takes each rank for a host of its own, and so does not see that they share a GPU.
        os.environ["NCCL_HOSTID"] = f"actorcomm-test-{rank}"
    kind, _, number = os.environ.get("ACTORCOMM_DEVICE", "").partition(":")
    if number:
        os.environ["ACTORCOMM_DEVICE"] = f"{kind}:{int(number) % int(os.environ['SHARED_GPUS'])}"
