"""A rank under torchrun, or with the argument `serve`, the store of their rendezvous.

After a fault all ranks start again, from a checkpoint of the last step.
"""

import ctypes
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np

from actorcomm.cli.bench.recovery.work import Brief, Work

PR_SET_PDEATHSIG = 1


def serve(brief: Brief) -> None:
    import torch.distributed as dist

    host, _, port = brief.coordinator.rpartition(":")
    _store = dist.TCPStore(host, int(port), is_master=True, wait_for_workers=False)
    while brief.is_wanted:
        time.sleep(1)


def main(brief: Brief) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It dies with its node, as ours do.
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    # The timeout is for the steps alone: a start takes longer.
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=brief.timeout)
    work, step, checkpoint = Work(brief, brief.host), 0, Path(brief.folder, "checkpoint.npz")
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            step, work.weights = int(saved["step"]), saved["weights"]
    dist.barrier()
    while brief.is_wanted:
        dist.group.WORLD.allreduce([torch.from_numpy(work.fill(step))], options).wait()
        work.commit(step)
        step += 1
        if dist.get_rank() == 0:
            np.savez(draft := f"{brief.folder}/{os.getpid()}.npz", step=step, weights=work.weights)
            os.replace(draft, checkpoint)


if __name__ == "__main__":
    try:
        (serve if "serve" in sys.argv else main)(Brief.given())
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would add to the stall.
