"""One rank of `actorcomm bench recovery`: it reduces without pause, and reports each change."""

import os
import sys
import time

import numpy as np

import actorcomm as ac
from actorcomm.cli.bench.crew import Line


def main(nbytes: int, transport: str, address: str) -> None:
    line = Line.to_benchmark(address)
    pattern = np.resize(np.arange(1021, dtype=np.float32), nbytes // 4)
    with ac.connect(transport=transport) as comm:
        line.send(rank=comm.rank, pid=os.getpid())
        x, total = pattern + comm.rank, np.empty_like(pattern)
        contributors: tuple[int, ...] = ()
        while True:
            comm.sync({}).wait()
            operation = comm.all_reduce(x, out=total)
            try:
                operation.wait()
            except ac.MembershipChanged:
                continue
            committed_at = time.monotonic()
            if operation.contributors != contributors:
                contributors = operation.contributors
                correct = np.array_equal(total, pattern * len(contributors) + sum(contributors))
                line.send(contributors=contributors, at=committed_at, correct=bool(correct))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
