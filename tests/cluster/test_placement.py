"""Reading the variables of other launchers."""

import os

import pytest

from actorcomm import Disconnected
from actorcomm.cluster.placement import STEP_PORTS, Way, find_placement

MASTER = "MASTER_ADDR=lab-0 MASTER_PORT=4000"
PLAIN = f"RANK=1 WORLD_SIZE=8 {MASTER}"
BATCH = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7"
STEP = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0"
NARROW = f"{STEP} SLURM_STEP_NUM_NODES=1"
WIDE = f"{STEP} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]"
HYDRA = "PMI_RANK=2 PMI_SIZE=6 MPI_LOCALNRANKS=3"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=5 PMIX_NAMESPACE=n@1"


@pytest.fixture
def place(monkeypatch):
    def find(settings):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(each.split("=") for each in settings.split()))
            return find_placement()

    return find


@pytest.mark.parametrize(
    "settings",
    [
        "",
        MASTER,
        BATCH,
        "WORLD_SIZE=1",
        "RANK=0 WORLD_SIZE=1",
        "RANK= WORLD_SIZE=",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        f"RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x {WIDE}",
    ],
)
def test_a_job_of_one(place, settings):
    assert place(settings) is None


@pytest.mark.parametrize(
    ("settings", "rank", "size", "way", "address"),
    [
        (PLAIN, 1, 8, Way.PORT, "lab-0:4000"),
        (f"{PLAIN} MASTER_ADDR=[::1] {HYDRA} {WIDE}", 1, 8, Way.PORT, "[::1]:4000"),
        (f"{PLAIN} TORCHELASTIC_USE_AGENT_STORE=True {WIDE}", 1, 8, Way.AGENT, "lab-0:4000"),
        (f"{PLAIN} TORCHELASTIC_USE_AGENT_STORE=False", 1, 8, Way.PORT, "lab-0:4000"),
        (f"{HYDRA} {WIDE}", 2, 6, Way.MPI, ":0"),
        (f"{HYDRA} {MASTER}", 2, 6, Way.PORT, "lab-0:4000"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=5", 4, 5, Way.HOST, ":0"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", 4, 5, Way.MPI, ":0"),
        (NARROW, 3, 4, Way.HOST, ":0"),
        (f"{NARROW} PMI_RANK=3 PMI_SIZE=4", 3, 4, Way.HOST, ":0"),
        (f"{NARROW} RANK=3 WORLD_SIZE=4", 3, 4, Way.HOST, ":0"),
        (f"{WIDE} WORLD_SIZE=4 {MASTER}", 3, 4, Way.PORT, "lab-0:4000"),
        (f"{WIDE} MASTER_PORT=5", 3, 4, Way.PORT, "gpu07:5"),
        (f"{WIDE} MASTER_PORT=5 SLURM_STEP_NODELIST=a,b[1,3]", 3, 4, Way.PORT, "a:5"),
        (f"{WIDE} MASTER_PORT=5 SLURM_STEP_NODELIST=r[2,4]n[1-9],x", 3, 4, Way.PORT, "r2n1:5"),
    ],
)
def test_the_innermost_launcher_counts(place, settings, rank, size, way, address):
    found = place(settings)
    assert (found.rank, found.size, found.way, str(found.address)) == (rank, size, way, address)


def test_each_step_has_a_name_and_a_port_of_its_own(place):
    steps = [place(f"{WIDE} SLURM_STEP_ID={step}") for step in range(5)]
    assert len({each.job for each in steps}) == len({each.address for each in steps}) == 5
    assert all(each.address.port in STEP_PORTS for each in steps)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("WORLD_SIZE=4", "RANK is not set"),
        ("RANK=0", "WORLD_SIZE is not set"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not set"),
        (f"{HYDRA} MASTER_ADDR=lab-0", "MASTER_PORT is not set"),
        ("PMI_SIZE=2", "PMI_RANK is not set"),
        (STEP, "SLURM_STEP_NODELIST is not set"),
        (f"{PLAIN} RANK=8", "RANK must be a whole number from 0 to 7 where WORLD_SIZE=8"),
        ("RANK=1 WORLD_SIZE=1", "from 0 to 0"),
        (f"{PLAIN} RANK=-1", "got '-1'"),
        (f"{PLAIN} WORLD_SIZE=two", "WORLD_SIZE must be"),
        (f"{PLAIN} WORLD_SIZE=9999", "from 1 to 8192"),
        (f"{PLAIN} MASTER_PORT=0", "MASTER_PORT must be"),
        (f"{PLAIN} MASTER_ADDR=lab-0:80", "MASTER_ADDR takes a name"),
        (f"{WIDE} WORLD_SIZE=8", "WORLD_SIZE=8 contradicts the launcher's SLURM_STEP_NUM_TASKS=4"),
        (f"{WIDE} RANK=0", "RANK=0 contradicts the launcher's SLURM_PROCID=3"),
        (f"{HYDRA} RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 contradicts the launcher's PMI_SIZE=6"),
    ],
)
def test_incomplete_or_contradictory_variables(place, settings, words):
    with pytest.raises(Disconnected, match=words):
        place(settings)
