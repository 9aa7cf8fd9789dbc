"""However the node ends, nothing of the job remains."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.jobs import await_mark, mark, until

STUBBORN = (
    "import signal, time; [signal.signal(s, signal.SIG_IGN) for s in (2, 15)]; time.sleep(200)"
)


def busy_with_children(comm, is_stubborn):
    if is_stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen([sys.executable, "-c", STUBBORN])
    x = comm.shared_empty(2_000_000)
    comm.sync({}).wait()
    mark(f"running {comm.rank}", child.pid)
    while True:
        comm.all_reduce(x, "max", out=x).wait()
        comm.all_reduce(np.ones(1)).wait()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def shared_files(processes):
    """The named files that these processes map as shared, and their Unix sockets' addresses."""
    mapped, addresses = set(), set()
    for process in processes:
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        mapped |= {line.split(maxsplit=5)[5] for line in lines if " rw-s " in line and "/" in line}
        addresses |= {connection.laddr for connection in process.net_connections("unix")} - {""}
    return mapped, addresses


@pytest.mark.parametrize(
    ("number", "is_stubborn", "code"),
    [
        (signal.SIGINT, False, 130),
        (signal.SIGTERM, False, 143),
        (signal.SIGTERM, True, 143),
        (signal.SIGKILL, False, -9),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGTERM ignored", "SIGKILL"],
)
def test_no_process_memory_or_socket_remains(
    jobs, tmp_path, monkeypatch, number, is_stubborn, code
):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    job = jobs.start(busy_with_children, 2, is_stubborn, flags=["--shutdown", 2])
    for rank in range(2):
        await_mark(job.folder / f"running {rank}")
    node = psutil.Process(job.node.pid)
    family = [node, *node.children(recursive=True)]
    assert len(family) == 5
    mapped, addresses = shared_files(family)
    assert mapped == {"/memfd:actorcomm (deleted)"}
    assert [name[:11] for name in addresses] == ["@actorcomm-"] * 2  # the broker and the beacon
    assert {link.laddr.ip for each in family for link in each.net_connections()} == {"127.0.0.1"}

    os.kill(node.pid, number)
    assert job.exit_code() == code
    until(lambda: all(map(is_gone, family)), "the processes to end")
    assert not addresses & set(Path("/proc/net/unix").read_text().split())
    assert list((tmp_path / "tmp").iterdir()) == []
    assert "replacing" not in job.output


def leaves_a_child(comm):
    return subprocess.Popen([sys.executable, "-c", STUBBORN]).pid


def test_a_ranks_children_end_with_it(jobs):
    job = jobs.start(leaves_a_child, 1)
    assert job.exit_code() == 0
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(job.returned()[0])
        until(lambda: is_gone(child), "the child to end")
