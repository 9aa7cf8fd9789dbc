"""`connect()` in processes that torchrun, mpiexec or the test itself has started."""

import asyncio
import multiprocessing
import os
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import actorcomm as ac
from actorcomm.rank.launchers import connect_through_store
from tests.jobs import MPI_ON_LOOPBACK, MPIEXEC, ROOT, await_mark, die, mark, until
from tests.node.test_adoption import own_node
from tests.node.test_cleanup import is_gone

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
STEPS = 6


def variables(rank, size, port, host="127.0.0.1"):
    given = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port}
    return {name: str(value) for name, value in given.items()} | {"GLOO_SOCKET_IFNAME": "lo"}


def start_by_hand(jobs, function, hosts, *arguments, secrets=None, **options):
    """One rank on each entry of `hosts`, where None is this one. Rank 0 starts last."""
    job, port = jobs.prepare(function, *arguments, **options), jobs.reserve_port()
    master = hosts[0].address if hosts[0] else "127.0.0.1"
    for rank, host in reversed(list(enumerate(hosts))):
        environment = variables(rank, len(hosts), port, master)
        environment |= {"ACTORCOMM_SECRET": secrets[rank]} if secrets else {}
        job.command(*job.script, environment=environment, host=host, program=[sys.executable])
    job.nodes.reverse()
    return job


def await_the_nodes_end(job):
    pids = {int(path.read_text()) for path in job.folder.glob("node of *")}
    assert pids

    def has_ended(pid):
        try:
            return is_gone(psutil.Process(pid))
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(has_ended, pids)), "the nodes to end")
    return pids


def train(victim):
    """The sum of all samples, whoever adds them. Then the size of a second connection."""
    with ac.connect() as comm:
        mark(f"node of {comm.rank}", own_node())
        state = {"step": 0, "total": 0}
        while (state := comm.sync(state).wait())["step"] < STEPS:
            if (comm.rank, state["step"]) == (victim, 2):
                die()
            share = np.arange(12)[comm.index :: comm.size] * (state["step"] + 1)
            try:
                total = state["total"] + int(comm.all_reduce(share.sum()).wait())
            except ac.MembershipChanged:
                continue
            state = {"step": state["step"] + 1, "total": total}
        members = comm.members
    with ac.connect(on_failure="shrink") as comm:
        return state["total"], members, int(comm.all_reduce(1).wait())


def trained(*survivors):
    total = sum(range(12)) * sum(range(1, STEPS + 1))
    return dict.fromkeys(survivors, (total, survivors, len(survivors)))


def test_plain_variables_outlive_rank_0_and_need_no_secret(jobs, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)
    job = start_by_hand(jobs, train, [None] * 3, 0)
    assert job.exit_codes() == [-9, 0, 0], job.output
    assert job.returned() == trained(1, 2)
    assert "rank 0 has died" in job.output
    assert "failed" not in job.output
    assert len(await_the_nodes_end(job)) == 1


def add_ones(comm):
    return comm.all_reduce(1).wait()


def test_the_master_may_be_an_ipv6_literal_where_no_name_can_be_looked_up(jobs, network):
    job, [host] = jobs.prepare(add_ones), network(1)
    for rank, master in enumerate(["::1", "[::1]"]):
        environment = variables(rank, 2, 29500, master)
        job.command(*job.script, environment=environment, host=host, program=[sys.executable])
    assert job.results() == {0: 2, 1: 2}


def test_the_second_of_two_hosts_outlives_rank_0(jobs, network):
    job = start_by_hand(jobs, train, network(2), 0)
    assert job.exit_codes() == [-9, 0], job.output
    assert job.returned() == trained(1)
    assert len(await_the_nodes_end(job)) == 2


def outlast_a_cut():
    with ac.connect(on_failure="shrink", failure_timeout=1) as comm:
        comm.barrier().wait()
        mark(f"node of {comm.rank}", own_node())
        while comm.all_reduce(1).wait() == 3:
            time.sleep(0.1)
        mark(f"went on {comm.rank}")
        await_mark("ended")
        comm.sync({}).wait()
        return comm.members


def test_a_host_that_is_cut_off_ends_and_does_not_come_back(jobs, network):
    hosts = network(3)
    job = start_by_hand(jobs, outlast_a_cut, hosts)
    node = psutil.Process(int(await_mark(job.folder / "node of 0")))
    for rank in (1, 2):
        await_mark(job.folder / f"node of {rank}")
    hosts[0].unplug()
    await_mark(job.folder / "went on 1")
    hosts[0].plug()
    assert job.nodes[0].exit_code() != 0
    until(lambda: is_gone(node), "the lost node to end")
    mark(job.folder / "ended")
    assert job.exit_codes()[1:] == [0, 0], job.output
    assert job.returned() == dict.fromkeys((1, 2), (1, 2))


def refused():
    with pytest.raises(ac.Disconnected) as caught, ac.connect():
        pass
    return str(caught.value)


def test_hosts_with_different_secrets_are_told_so(jobs, network):
    job = start_by_hand(jobs, refused, network(2), secrets=["one", "other"])
    [error] = set(job.results().values())
    assert "rank 1 on" in error
    assert "another secret than rank 0" in error


async def tick_while_meeting(port):
    async def join():
        async with ac.connect() as comm:
            return await comm.all_gather(comm.rank)

    child = multiprocessing.get_context("fork").Process(target=join_later, args=[port])
    child.start()
    os.environ.update(variables(0, 2, port))
    joining = asyncio.create_task(join())
    await asyncio.sleep(0.05)
    mark("the loop runs")
    return (await joining).tolist(), child


def join_later(port):
    await_mark("the loop runs")
    os.environ.update(variables(1, 2, port))
    with ac.connect() as comm:
        comm.all_gather(comm.rank).wait()


def beside_a_forked_rank(port):
    ranks, child = ac.run(tick_while_meeting(port))
    child.join()
    return ranks, child.exitcode, {"torch", "mpi4py"} & set(sys.modules)


def test_meeting_blocks_no_loop_and_a_forked_rank_ends_well(jobs):
    job = jobs.prepare(beside_a_forked_rank, jobs.reserve_port())
    job.command(*job.script, program=[sys.executable])
    assert job.results() == {0: ([0, 1], 0, set())}
    assert job.output == ""


def fork_beside_torch():
    import torch.distributed  # noqa: F401

    child = multiprocessing.get_context("fork").Process(target=beside_torch, args=[1])
    child.start()
    beside_torch(0)
    child.join()
    return child.exitcode


def beside_torch(rank):
    import torch
    import torch.distributed as dist

    os.environ.update(variables(rank, 2, 29500))

    def add_both_ways(comm):
        dist.all_reduce(theirs := torch.tensor(rank + 1))
        assert comm.all_reduce(rank + 1).wait() == int(theirs) == 3

    with ac.connect() as comm:
        dist.init_process_group("gloo")
        add_both_ways(comm)
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = "29501"
    dist.init_process_group("gloo")
    with ac.connect() as comm:
        add_both_ways(comm)

    tcp, held = dist.TCPStore("127.0.0.1", 29502, 2, rank == 0), []
    for store in (dist.PrefixStore("ours", tcp), dist.FileStore("store", 2)):
        with connect_through_store(store, 1 - rank, 2, timeout=60) as comm:
            assert comm.rank == 1 - rank
            add_both_ways(comm)
        until(lambda: threading.active_count() == 1, "the workers, which nobody joins, to end")
        held.append(psutil.Process().num_fds())
    assert held[0] == held[1], held
    dist.barrier()
    dist.destroy_process_group()


def test_torch_may_have_the_port_before_or_after_and_any_store_serves(jobs, network):
    # On a host of its own, since torch's store asks the name server about its callers.
    job = jobs.prepare(fork_beside_torch)
    job.command(*job.script, program=[sys.executable], host=network(1)[0])
    assert job.results() == {0: 0}
    assert "[node]" not in job.output


class FolderStore:
    """It spares these ranks the import of torch."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)

    def set(self, key, value):
        (draft := self._folder / str(os.getpid())).write_bytes(value)
        draft.rename(self._path(key))

    def get(self, key):
        return self._path(key).read_bytes()

    def add(self, key, amount):
        with open(self._path(key), "ab", buffering=0) as file:
            file.write(b"." * amount)
            return file.tell()

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)

    def _path(self, key):
        return self._folder / key.replace("/", " ")


def through_stores_under_a_node():
    rank = int(os.environ["RANK"])
    with connect_through_store(FolderStore("own"), rank, 3, timeout=60) as comm:
        with connect_through_store(FolderStore("inner"), rank, 3, timeout=60) as inner:
            found = [inner.all_gather(rank).wait().tolist()]
        found.append(comm.all_gather(rank).wait().tolist())
    with connect_through_store(FolderStore("turned"), 2 - rank, 3, timeout=60) as comm:
        return *found, comm.all_gather(rank).wait().tolist()


def test_a_nodes_ranks_use_it_only_if_it_fits_all_and_is_free(jobs):
    job = jobs.start(through_stores_under_a_node, 3)
    assert job.results() == dict.fromkeys(range(3), ([0, 1, 2], [0, 1, 2], [2, 1, 0]))
    written = {
        name: b"".join(path.read_bytes() for path in (job.folder / name).iterdir())
        for name in ("own", "inner", "turned")
    }
    assert [b"\0actorcomm-" in each for each in written.values()] == [False, True, True]
    secret = Path(os.environ["XDG_CONFIG_HOME"], "actorcomm/secret").read_text().strip()
    assert not any(secret.encode() in each for each in written.values())


def fail_once():
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with ac.connect() as comm:
        mark(f"node of {comm.rank} in {attempt}", own_node())
        ranks = comm.all_gather(comm.rank).wait().tolist()
        if attempt == 0:
            die() if comm.rank == 0 else time.sleep(60)
        return attempt, ranks


def test_torchrun_starts_all_again_and_they_meet_in_the_same_store(jobs, network):
    job, [host] = jobs.prepare(fail_once), network(1)
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
    flags += ["--start-method", "fork", "--run-path"]  # So that torch is imported only once.
    job.command(*flags, ROOT / "tests/jobs.py", job.script[-1], program=TORCHRUN, host=host)
    assert job.exit_code() == 0, job.output
    assert job.returned() == dict.fromkeys(range(2), (1, [0, 1]))
    assert len(await_the_nodes_end(job)) == 2


def train_without_mpi(victim):
    sys.modules["mpi4py"] = None
    return train(victim)


def mpiexec(job, *flags, **where):
    job.command("-iface", "lo", *flags, sys.executable, *job.script, program=[MPIEXEC], **where)


def test_mpiexecs_survivors_go_on_if_it_lets_them(jobs):
    job = jobs.prepare(train_without_mpi, 0)
    mpiexec(job, "-disable-auto-cleanup", "-n", 2, "sh", "-c", '"$@"; exit $?', "sh")
    assert job.exit_code() == 128 + 9
    assert job.returned() == trained(1), job.output
    await_the_nodes_end(job)


def test_mpiexecs_ranks_on_several_hosts_meet_through_mpi(jobs, network):
    job = jobs.prepare(train, None)
    hosts = ["-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2", "-n", 2]
    mpiexec(job, *hosts, environment=MPI_ON_LOOPBACK, host=network(1)[0])
    assert job.results() == trained(0, 1)


def test_ranks_that_never_come_are_named(jobs, monkeypatch):
    for name, value in variables(0, 4, jobs.reserve_port()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ac.Disconnected, match="ranks 1, 2, 3 did not come"):
        ac.connect(op_timeout=0.1).__enter__()
    with (
        socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))),
        pytest.raises(ac.Disconnected, match=r"rank 0 cannot listen .* already in use"),
    ):
        ac.connect(op_timeout=0.1).__enter__()


@pytest.mark.parametrize(
    ("rank", "size", "options", "words"),
    [
        (2, 2, {}, "rank must be below size"),
        (0, 2, {"timeout": 0}, "timeout"),
        (0, 2, {"transport": "mpi"}, "takes its ranks from MPI"),
    ],
)
def test_bad_arguments_for_a_store(rank, size, options, words):
    with pytest.raises(ac.InvalidArgument, match=words):
        connect_through_store(None, rank, size, **{"timeout": 1} | options)
