"""On a Python that lacks these calls, as conda's does."""

import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from actorcomm import syscalls


@pytest.fixture(autouse=True)
def lacking(monkeypatch):
    for module, name in (os, "memfd_create"), (os, "pidfd_open"), (signal, "pidfd_send_signal"):
        monkeypatch.delattr(module, name, raising=False)


def test_a_memfd_has_its_name_and_is_not_inherited():
    with open(fd := syscalls.memfd_create("probe"), "rb"):
        assert os.readlink(f"/proc/self/fd/{fd}") == "/memfd:probe (deleted)"
        assert not os.get_inheritable(fd)


def test_a_pidfd_carries_a_signal_and_tells_of_the_exit():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pidfd = syscalls.pidfd_open(child.pid)
        syscalls.pidfd_send_signal(pidfd, signal.SIGTERM)
        assert select.select([pidfd], [], [], 60)[0] == [pidfd]
    assert child.returncode == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, signal.SIGTERM)
    os.close(pidfd)


def test_no_other_module_counts_on_them():
    files = Path(syscalls.__file__).parent.rglob("*.py")
    pattern = r"\b(os|signal)\.(memfd_create|pidfd_\w+)"
    assert [file.name for file in files if re.search(pattern, file.read_text())] == ["syscalls.py"]
