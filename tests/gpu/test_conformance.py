"""The conformance suite on GPU arrays: over NCCL, through the host, and beside CPU ranks."""

import pytest

from tests.comm import conformance
from tests.comm.places import use_gpu

SETTINGS = {
    "nccl": {"ranks": 4, "transport": "nccl"},
    "mixed": {"ranks": 4, "flags": ["--devices", "0,cpu,1,2"]},
    "staged": {"ranks": 2, "transport": "tcp"},
}


def conform(comm, seed, repeats):
    use_gpu(comm)
    count = conformance.conform_at_every_size(comm, seed, repeats, large_share=0.04)
    return count, comm.device


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_equal_numpys(jobs, gpus, request, setting):
    options, repeats = dict(SETTINGS[setting]), max(1, request.config.getoption("repeats") // 2)
    job = jobs.start(
        conform, options.pop("ranks"), setting, repeats, environment=gpus(4), **options
    )
    results = job.results(timeout=150 * repeats)
    assert min(count for count, _ in results.values()) >= repeats * len(conformance.CALLS)
    on_cpu = [rank for rank, (_, device) in results.items() if device == "cpu"]
    assert on_cpu == ([1] if setting == "mixed" else [])
    assert ("cross the host's memory" in job.output) == (setting == "mixed")
