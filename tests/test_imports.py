"""A job waits for its node's imports and then for its ranks', so they load only what it uses."""

import json
import re

from benchmarks import startup

NEEDED_BY_NEITHER = {
    *("typer", "pydantic", "rich", "psutil", "cloudpickle", "safetensors", "ml_dtypes"),
    *("torch", "cupy", "mpi4py", "ray", "etcd3gw", "cryptography", "prometheus_client"),
    *("tempfile", "importlib.metadata", "importlib.resources", "multiprocessing"),
    *("actorcomm.training", "actorcomm.spawning", "actorcomm.testing", "actorcomm.config"),
}
NOT_BY_A_NODE = {"numpy", "actorcomm.comm", "actorcomm.schedules", "actorcomm.cli.commands"}
NOT_BY_A_RANK = {
    *("actorcomm.node", "actorcomm.cli", "actorcomm.cluster.mesh", "actorcomm.protocol.job"),
    *("actorcomm.compression.quantize", "actorcomm.optim.adam"),
}


def test_a_plain_job_loads_nothing_that_it_does_not_use(jobs):
    verbose = {"PYTHONVERBOSE": "1"}
    job = jobs.command("run", "-n", 2, startup.RANK, "ours", environment=verbose)
    assert job.exit_code() == 0, job.output
    node = set(re.findall(r"^import '([\w.]+)'", job.output, re.MULTILINE))
    ranks = set(re.findall(r"^\[\d\] import '([\w.]+)'", job.output, re.MULTILINE))
    assert "actorcomm.node.launch" in node
    assert "actorcomm.rank.connect" in ranks
    assert not node & (NEEDED_BY_NEITHER | NOT_BY_A_NODE)
    assert not ranks & (NEEDED_BY_NEITHER | NOT_BY_A_RANK)


def test_the_benchmark_has_every_figure(capsys):
    startup.main(ranks=1, rounds=1, peers=False, as_json=True)
    figures = json.loads(capsys.readouterr().out)
    assert tuple(figures["imports"]) == startup.IMPORTS
    first, last = (figures[part]["actorcomm run"]["median_s"] for part in ("first_result", "exit"))
    assert 0 < first < last
    startup.show(figures, 1)
    assert f"first result {first:.3f} s" in capsys.readouterr().out


def test_a_look_at_a_node_loads_no_benchmark_and_no_array_library(jobs):
    job = jobs.command("status", "--help", environment={"PYTHONVERBOSE": "1"})
    assert job.exit_code() == 0
    assert "Usage: actorcomm status" in job.output
    assert not re.findall(r"^import '(numpy|actorcomm.cli.bench)'", job.output, re.MULTILINE)
