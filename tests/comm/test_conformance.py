"""Every collective, algorithm, dtype and layout on 1 to 9 real ranks, on each transport."""

import pytest

from tests.comm import conformance

SETTINGS = {
    "shm": {"ranks": 9},
    "tcp": {"ranks": 9, "transport": "tcp"},
    "both": {"ranks": [4, 2, 3]},
    "tls": {"ranks": [2, 1], "flags": ["--tls"]},
    "gloo": {"ranks": 3, "transport": "gloo"},
    "mpi": {"ranks": 3, "transport": "mpi"},
}


def conform(comm, seed, repeats):
    return conformance.conform_at_every_size(comm, seed, repeats, large_share=0.04)


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_equal_numpys(jobs, request, setting):
    options, repeats = dict(SETTINGS[setting]), request.config.getoption("repeats")
    if setting in ("gloo", "mpi"):  # They ignore `algorithm`, so a pass repeats most calls.
        repeats = max(1, repeats // 2)
    job = jobs.start(conform, options.pop("ranks"), setting, repeats, **options)
    counts = job.results(timeout=60 * repeats)
    assert min(counts.values()) >= repeats * len(conformance.CALLS)
