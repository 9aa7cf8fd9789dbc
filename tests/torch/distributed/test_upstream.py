"""PyTorch's own tests of a backend, from the installed wheel.

They choose by the backend's name which of them run. So they are loaded as for Gloo, and again as
for MPI, which alone gets those of all-to-all. Here they all share one job.
"""

import contextlib
import importlib
import os
import sys
import unittest
import warnings
from pathlib import Path

import torch.distributed as dist

from tests.torch.distributed.forks import OURS, fork_ranks, world

RANKS = 3
SUITE = "torch.testing._internal.distributed.distributed_test"
# torch refuses the first on any backend but Gloo. The second repeats the last test, in 5 s.
LEFT_OUT = ("test_monitored_barrier", "test_barrier_timeout_group")
ENDS_THE_JOB = "test_barrier_timeout_full_group"
ASK_FOR_GLOO_BY_NAME = "test_accumulate_gradients"  # to choose the CPU


def load_as_for(backend, prefix):
    os.environ["BACKEND"] = backend
    sys.modules.pop(SUITE, None)
    module = importlib.import_module(SUITE)

    class Case(module.TestDistBackend, module.DistributedTest._DistTestBase):
        pass

    names = [
        name for name in dir(Case) if name.startswith(prefix) and not name.startswith(LEFT_OUT)
    ]
    is_skipped = {name: hasattr(getattr(Case, name), "__unittest_skip__") for name in names}
    return [(module, Case, name) for name in names if not is_skipped[name]]


def run_all(rank, size, tests):
    from torch.testing._internal.common_utils import set_rng_seed

    passed = []
    with world(OURS, rank, size):
        for module, case, name in tests:
            dist.barrier()
            test = case(name)
            test.rank = rank
            module.BACKEND = "gloo" if name.startswith(ASK_FOR_GLOO_BY_NAME) else OURS
            set_rng_seed()
            with contextlib.suppress(unittest.SkipTest, SystemExit):  # It wants GPUs.
                getattr(test, name)()
                passed.append(name)
        test._barrier()
    return passed


def run_on_forks():
    warnings.simplefilter("ignore")  # torch's own
    os.environ.update(WORLD_SIZE=str(RANKS), TEMP_DIR=os.getcwd())
    for folder in ("barrier", "test_dir"):
        Path(folder).mkdir()
    tests = load_as_for("mpi", "test_all_to_all") + load_as_for("gloo", "test_")
    os.environ["BACKEND"] = "mpi"  # Otherwise the tests of subgroups want 8 ranks.
    return fork_ranks(run_all, RANKS, sorted(tests, key=lambda test: test[2] == ENDS_THE_JOB))


def test_all_that_run_on_a_cpu_pass(jobs):
    for passed in jobs.run(run_on_forks, 1)[0]:
        assert len(passed) == 117
        assert {"test_DistributedDataParallelCPU", "test_gather_group", ENDS_THE_JOB} <= set(passed)
