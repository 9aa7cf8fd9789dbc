"""The SLURM batch script and the Kubernetes manifest. A real SLURM starts only with --slurm."""

import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import actorcomm as ac
from tests import slurm as cluster
from tests.jobs import ROOT, await_mark, die, mark, until
from tests.machines import name_hosts
from tests.rank.test_launchers import train, trained

ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def train_until_told(comm):
    """Each step adds up all samples. The test follows the marks, and has a rank die by one."""
    state, host = {"step": 0, "total": 0}, socket.gethostname()
    while True:
        state = comm.sync(state).wait()
        if comm.rank == comm.leader:
            mark("members", " ".join(map(str, comm.members)))
        if not comm.joined_late and Path(f"kill {host}").exists():
            die()
        share = np.arange(12)[comm.index :: comm.size].sum()
        try:
            total, ends = comm.all_reduce(np.array([share, Path("end").exists()])).wait()
        except ac.MembershipChanged:
            continue
        state = {"step": state["step"] + 1, "total": state["total"] + int(total)}
        if ends:
            return state["total"] / state["step"], state["step"], host
        time.sleep(0.1)


def await_size(job, size):
    until(lambda: len(await_mark(job.folder / "members").split()) == size, f"{size} members")


def hosts_at_the_end(job):
    means, steps, hosts = zip(*job.returned().values(), strict=True)
    assert (set(means), len(set(steps))) == ({sum(range(12))}, 1), job.output
    return sorted(hosts)


def test_the_manifests_pods_outlive_the_first_and_take_in_its_replacement(jobs, network, tmp_path):
    import yaml

    service, manifest = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    template, count = manifest["spec"]["template"], manifest["spec"]["completions"]
    [container], domain = template["spec"]["containers"], template["spec"]["subdomain"]
    flags = dict(word.split("=") for word in container["command"] if "=" in word)
    assert domain == service["metadata"]["name"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert template["spec"]["terminationGracePeriodSeconds"] > int(flags["--shutdown"])
    assert manifest["spec"]["parallelism"] == count

    job = jobs.prepare(train_until_told)
    job.environment = ON_PATH | {each["name"]: "from a Secret" for each in container["env"]}
    job.environment["XDG_CONFIG_HOME"] = os.devnull
    names = [f"{manifest['metadata']['name']}-{index}.{domain}" for index in range(count)]
    pods = name_hosts(tmp_path, network(count), names, is_container=True)
    for pod in pods:
        job.command(*job.script, program=container["command"], host=pod)
    await_size(job, 3)
    [process_1] = psutil.Process(job.nodes[0].pid).children()
    process_1.send_signal(signal.SIGTERM)
    assert job.nodes[0].exit_code() == 128 + signal.SIGTERM
    await_size(job, 2)
    job.command(*job.script, program=container["command"], host=pods[0])
    await_size(job, 3)
    mark(job.folder / "end")
    assert job.exit_codes()[1:] == [0, 0, 0], job.output
    assert hosts_at_the_end(job) == ["train-0", "train-1", "train-2"]


@pytest.fixture
def slurm(request, tmp_path_factory):
    if not request.config.getoption("slurm"):
        pytest.skip("it starts a SLURM cluster; pass --slurm")
    if reason := cluster.why_unavailable():
        pytest.fail(reason)
    folder = tmp_path_factory.mktemp("s") / "slurm"  # Short, since it holds sockets.
    with cluster.Slurm(folder, request.getfixturevalue("network")(4)) as running:
        yield running


def submit(slurm, job):
    job.environment = slurm.environment | ON_PATH | {"RANKS_PER_HOST": "2"}
    words = ["--wait", "--output=log", ROOT / "examples/slurm.sbatch", *job.script]
    job.command(*words, program=["sbatch"], host=slurm.head)
    await_size(job, 6)
    return job.folder / "log"


def test_the_batch_script_outlives_ranks_and_a_host(jobs, slurm):
    log = submit(slurm, job := jobs.prepare(train_until_told))
    mark(job.folder / "kill n1")
    until(lambda: len(set(re.findall(r"replacing rank \d", log.read_text()))) == 2, "replacements")
    await_size(job, 6)
    slurm.slurmd["n2"].kill()
    await_size(job, 4)
    until(lambda: slurm.ask("sinfo", "-hn", "n2", "-o", "%t").startswith("down"), "SLURM to notice")
    time.sleep(3)  # Its WaitTime.
    mark(job.folder / "end")
    job.exit_code()
    assert hosts_at_the_end(job) == ["n1", "n1", "n3", "n3"], log.read_text()


def drain_when_told(comm):
    try:
        train_until_told(comm)
    except ac.Drained:
        return "drained"


def test_the_batch_scripts_signal_drains_all_ranks(jobs, slurm):
    log = submit(slurm, job := jobs.prepare(drain_when_told))
    slurm.ask("scancel", "--signal=TERM", "--name=actorcomm", "1")
    job.exit_code()
    assert job.returned() == dict.fromkeys(range(6), "drained"), log.read_text()


@pytest.mark.parametrize("flags", [["--nodes=1"], ["--nodes=3"], ["--nodes=2", "--mpi=pmi2"]])
def test_sruns_own_tasks_outlive_rank_0(jobs, slurm, flags):
    job = jobs.prepare(train, 0)
    words = ["--ntasks=3", "--kill-on-bad-exit=0", "--wait=0", *flags, sys.executable, *job.script]
    job.command(*words, program=["srun"], environment=slurm.environment, host=slurm.head)
    job.exit_code()
    assert job.returned() == trained(1, 2), job.output


def test_a_batch_script_without_srun_is_a_job_of_one(jobs, slurm):
    job = jobs.prepare(train)
    code = "import actorcomm; print(actorcomm.connect().__enter__().size)"
    words = ["--wait", "--ntasks=3", "--output=log", f"--wrap={sys.executable} -c '{code}'"]
    job.command(*words, program=["sbatch"], environment=slurm.environment, host=slurm.head)
    assert (job.exit_code(), (job.folder / "log").read_text()) == (0, "1\n")
