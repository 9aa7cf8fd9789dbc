"""`transport="gloo"`. The conformance and kill tests have a setting for it too."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.transports import gloo
from actorcomm.transports.gloo import load_torch
from tests.jobs import await_mark, mark, until
from tests.transports import libraries


def held():
    own = psutil.Process()
    names = [name_of(thread) for thread in own.threads()]
    return sum("gloo" in name for name in names), len(own.net_connections("tcp"))


def name_of(thread):
    try:
        with open(f"/proc/self/task/{thread.id}/comm") as file:
            return file.read()
    except OSError:  # The thread has just ended.
        return ""


def beside_torchs_own_group():
    import torch
    import torch.distributed as dist

    with ac.connect(transport="gloo") as comm:
        libraries.check_all(comm, "gloo")
        assert not dist.is_initialized()
        assert held()[0] > 0
        assert {link.laddr.ip for link in psutil.Process().net_connections()} == {"127.0.0.1"}
    until(lambda: held() == (0, 0), "Gloo's threads and sockets to go")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=comm.rank, world_size=3)
    with ac.connect(transport="gloo") as comm:
        libraries.check_every_collective(comm, "gloo")
    dist.all_reduce(total := torch.tensor(comm.rank + 1))
    dist.destroy_process_group()
    return int(total)


def test_gloo_carries_all_and_leaves_nothing_but_the_users_own_group(jobs):
    job = jobs.start(beside_torchs_own_group, 3)
    assert job.results() == dict.fromkeys(range(3), 6)
    assert job.output == ""


def reduce_until_alone(comm):
    x = np.ones(3_000_000)
    operation = comm.all_reduce(x)
    assert (operation.wait() == 2).all()
    ends = {link.laddr.ip for link in psutil.Process().net_connections()}
    mark(f"running {comm.rank}")
    await_mark("slowed")
    assert np.array_equal(comm.broadcast(x, 0).wait(), x)
    return operation.algorithm, ends, len(gloo._stuck)


def test_between_hosts_of_which_one_is_lost_in_silence(jobs, network):
    """The founder listens everywhere, so it has to learn its own address from its peer's.

    Its last call is stuck in Gloo for good, which must hold up neither the job nor the exit.
    """
    pytest.importorskip("torch")
    first, second = network(2)
    job = jobs.prepare(reduce_until_alone, transport="gloo", on_failure="shrink")
    flags = ["--node-timeout", 2]
    founder = job.add_node(1, "--listen", "0.0.0.0", "--min-ranks", 2, *flags, host=first)
    job.add_node(1, "--join", first.address, *flags, host=second)
    for rank in range(2):
        await_mark(job.folder / f"running {rank}")
    received = second.traffic().received
    assert received > 24_000_000
    second.shape(20e6)
    mark(job.folder / "slowed")
    until(lambda: second.traffic().received > received + 300_000, "the middle of a message")
    second.unplug()
    assert founder.exit_code() == 0, job.output
    assert job.returned() == {0: ("gloo", {"127.0.0.1", first.address}, 1)}
    assert "terminate called" not in job.output


def test_without_torch():
    said = libraries.run_alone("gloo", hidden="torch")
    assert said.startswith('Unavailable transport="gloo" needs torch, and it is not installed')
    assert "pip install '.[torch]'" in said


def test_a_torch_that_has_changed_its_private_names(monkeypatch):
    dist = SimpleNamespace(is_available=lambda: True, is_gloo_available=lambda: True)
    dist.ProcessGroupGloo = SimpleNamespace(_Options=object)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(distributed=dist, __version__="9.0"))
    monkeypatch.setitem(sys.modules, "torch.distributed", dist)
    with pytest.raises(ac.Unavailable, match=r"needs _devices, .* torch 9\.0 lacks"):
        load_torch()


def test_an_interface_that_is_not_there():
    pytest.importorskip("torch")
    said = libraries.run_alone("gloo", GLOO_SOCKET_IFNAME="lo,absent0")
    assert said.startswith("Unavailable GLOO_SOCKET_IFNAME names 'absent0'")
