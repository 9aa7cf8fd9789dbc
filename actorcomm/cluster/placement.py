"""What another launcher's variables say: which rank this is, of how many, and where they meet."""

import os
import re
import socket
import zlib
from enum import Enum, auto
from typing import NamedTuple

from actorcomm.cluster.addresses import MAX_PORT, parse_host
from actorcomm.cluster.embedding import peer_of
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.joining import Address

STEP_PORTS = range(20000, 29000)  # below torch's usual one, and those that the kernel hands out


class Way(Enum):
    AGENT = auto()  # torchrun's store, at the address
    PORT = auto()  # rank 0 listens at the address
    HOST = auto()  # all are on this host
    MPI = auto()


class Placement(NamedTuple):
    rank: int
    size: int
    way: Way
    address: Address = Address("", 0)
    job: str = ""  # as the launcher names it, if it does


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_size: str = ""


_PLAIN = _Launcher("RANK", "WORLD_SIZE")
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_HYDRA = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_SRUN = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # A batch script has only the first.


def find_other_launcher() -> str | None:
    """A setting, as NAME=VALUE, by which a launcher says that it started several ranks."""
    names = (each.size for each in (_PLAIN, _OPEN_MPI, _HYDRA, _SRUN))
    return next((_show(name) for name in names if _get(name) not in ("", "1")), None)


def find_placement() -> Placement | None:
    """None in a job of one."""
    if (launcher := _choose_launcher()) is None:
        return None
    from actorcomm.protocol.coordinator import MAX_RANKS  # Most ranks need none of a node's code.

    size = _number(launcher.size, 1, MAX_RANKS)
    if size == 1 and not _get(launcher.rank):
        return None
    _require(launcher.rank, because=launcher.size)
    rank = _number(launcher.rank, 0, size - 1, f" where {_show(launcher.size)}")
    return None if size == 1 else Placement(rank, size, *_find_way(launcher))


def _choose_launcher() -> _Launcher | None:
    """They nest, and the innermost counts."""
    outer = next((each for each in (_OPEN_MPI, _HYDRA, _SRUN) if _get(each.size)), None)
    if outer is _HYDRA and not _get(_HYDRA.local_size) and _get(_SRUN.size) == _get(_HYDRA.size):
        outer = _SRUN  # With --mpi=pmi2, it sets some of Hydra's.
    if outer is None:
        if _get(_PLAIN.rank):
            _require(_PLAIN.size, because=_PLAIN.rank)
        return _PLAIN if _get(_PLAIN.size) else None
    pairs = (_PLAIN.size, outer.size), (_PLAIN.rank, outer.rank)
    conflicts = [(name, its) for name, its in pairs if _get(name) not in ("", _get(its))]
    # Many images set these for a job of one, whatever starts them.
    is_default = _get(_PLAIN.size) == "1" and not _get("TORCHELASTIC_RUN_ID")
    is_whole = _get(_PLAIN.rank) and _get(_PLAIN.size) and not is_default
    if is_whole and (conflicts or _get("MASTER_ADDR")):
        return _PLAIN
    for name, its in conflicts:
        raise Disconnected(
            f"{_show(name)} contradicts the launcher's {_show(its)}. Unset {name} to join the "
            f"launcher's other processes, or {outer.size} to leave them out."
        )
    return outer


def _find_way(launcher: _Launcher) -> tuple[Way, Address, str]:
    nowhere = Address("", 0)
    if _get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return Way.AGENT, _master(launcher), ""
    if launcher is _SRUN:
        job = ".".join(map(_get, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")))
        if _get("SLURM_STEP_NUM_NODES") == "1" and not _get("MASTER_ADDR"):
            return Way.HOST, nowhere, job
        host = _master_host() if _get("MASTER_ADDR") else _first_host_of_step()
        port = STEP_PORTS[zlib.crc32(os.fsencode(job)) % len(STEP_PORTS)]
        return Way.PORT, Address(host, _master_port() if _get("MASTER_PORT") else port), job
    if launcher is _PLAIN or _get("MASTER_ADDR"):
        return Way.PORT, _master(launcher), ""
    if _get(launcher.local_size) == _get(launcher.size) and (job := _name_mpi_job(launcher)):
        return Way.HOST, nowhere, job
    return Way.MPI, nowhere, ""


def _name_mpi_job(launcher: _Launcher) -> str:
    """Among those on this host. Empty if the launcher gives nothing to tell them apart by."""
    if launcher is _OPEN_MPI:
        return _get("PMIX_NAMESPACE")
    try:
        with socket.fromfd(int(_get("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as to_proxy:
            return str(peer_of(to_proxy) or "")
    except (OSError, ValueError):  # A wrapper has closed it.
        return ""


def _first_host_of_step() -> str:
    """From a list such as `gpu[07-09,12],rack[1-2]n[1-4]`."""
    _require("SLURM_STEP_NODELIST", because=_SRUN.size)
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", _get("SLURM_STEP_NODELIST")).partition(",")[0]
    return _host("SLURM_STEP_NODELIST", first)


def _master(launcher: _Launcher) -> Address:
    _require("MASTER_ADDR", "MASTER_PORT", because=launcher.size)
    return Address(_master_host(), _master_port())


def _master_host() -> str:
    return _host("MASTER_ADDR", _get("MASTER_ADDR"))


def _master_port() -> int:
    return _number("MASTER_PORT", 1, MAX_PORT)


def _host(name: str, text: str) -> str:
    try:
        return parse_host(name, text)
    except InvalidArgument as error:
        raise Disconnected(str(error)) from None


def _require(*names: str, because: str) -> None:
    if missing := [name for name in names if not _get(name)]:
        verb, them = ("is", "it") if len(missing) == 1 else ("are", "them")
        raise Disconnected(
            f"{_show(because)} says that this process is one of a job's ranks, but "
            f"{' and '.join(missing)} {verb} not set. Set {them} on every rank, start the job "
            f"with `actorcomm run -n N`, or unset {because} for a job of one."
        )


def _number(name: str, lowest: int, highest: int, where: str = "") -> int:
    text = _get(name)
    if not (re.fullmatch(r"[0-9]{1,9}", text) and lowest <= int(text) <= highest):
        raise Disconnected(
            f"{name} must be a whole number from {lowest} to {highest}{where}; got {text!r}"
        )
    return int(text)


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _show(name: str) -> str:
    return f"{name}={_get(name)}"
