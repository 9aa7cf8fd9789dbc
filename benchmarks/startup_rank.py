"""A rank of `benchmarks.startup`: one all-reduce, with only the imports that its library needs."""

import os
import sys
import time


def ours():
    import numpy as np

    import actorcomm as ac

    with ac.connect() as comm:
        report(comm.all_reduce(np.arange(3.0) + comm.rank).wait())


def mpi():
    import numpy as np
    from mpi4py.MPI import COMM_WORLD

    total = np.empty(3)
    COMM_WORLD.Allreduce(np.arange(3.0) + COMM_WORLD.rank, total)
    report(total)


def gloo():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.arange(3.0) + dist.get_rank())
    report(total)
    dist.destroy_process_group()


def report(total):
    now = time.monotonic()  # All processes of a machine share this clock.
    os.write(1, f"result at {now} is {total.tolist()}\n".encode())


if __name__ == "__main__":
    {"ours": ours, "mpi": mpi, "gloo": gloo}[sys.argv[1]]()
