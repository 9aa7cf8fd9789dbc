"""What a job that has ended has left on its hosts."""

import contextlib
import os
import re
from pathlib import Path

import psutil


def shared_files(fleet):
    """The files in /dev/shm that the job maps while it runs. Other programs use that folder too."""
    pids = [site.node.pid for site in fleet.sites] + [rank.process.pid for rank in fleet.ranks()]
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(re.findall(r"/dev/shm/\S+", maps))


def complaints(fleet, shared):
    files = [*filter(os.path.exists, shared), *(fleet.folder / "tmp").iterdir()]
    files += filter(Path.is_socket, fleet.folder.iterdir())
    found = [f"the file {path} is left" for path in files]
    hosts = {_namespace_of(site.host.pid): site for site in fleet.sites}
    for pid in psutil.pids():
        if (site := hosts.get(_namespace_of(pid))) is not None and pid != site.host.pid:
            found.append(f"process {pid} is left on host {site.number}")
    for site in fleet.sites:
        if sockets := Path(f"/proc/{site.host.pid}/net/unix").read_text().splitlines()[1:]:
            found.append(f"Unix sockets are left on host {site.number}: {sockets}")
    return found


def _namespace_of(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None
