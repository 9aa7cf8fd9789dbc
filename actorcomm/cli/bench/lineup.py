"""Which libraries take part in a benchmark of collectives, and starting them."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.placement import Placement
from actorcomm.errors import InvalidArgument, install_command, require_choice

APIS = {"own": "ours", "torch": "our_backend"}  # and their modules among the libraries
_RANK = ["-m", "actorcomm.cli.bench.collective_rank"]
_REMEDIES = {"mpi": "pip install mpich mpi4py", "gloo": "pip install torch"}


def check_api(api: str, placement: Placement, has_algorithms: bool) -> None:
    require_choice("--api", api, APIS)
    if api == "torch" and (placement.gpus or has_algorithms):
        raise InvalidArgument("--api torch goes with neither --device cuda nor --algorithms")
    if api == "torch" and find_spec("torch") is None:
        raise InvalidArgument(f"--api torch needs PyTorch. Run {install_command('torch')}.")


def choose_peers(named: Sequence[str] | None, placement: Placement) -> list[str]:
    """Unless they are named, those that are installed and would use the same medium."""
    if placement.gpus:
        for peer in named or ():
            require_choice("with --device cuda, each peer", peer, ["nccl", "none"])
        return ["nccl"] if named is None or "nccl" in named else []
    installed = {"mpi": _mpiexec() and find_spec("mpi4py"), "gloo": find_spec("torch")}
    alike = ["gloo"] if placement.uses_tcp else list(_REMEDIES)
    wanted = alike if named is None else named
    for peer in wanted:
        require_choice("each peer", peer, [*_REMEDIES, "none"])
        if peer == "mpi" and placement.bits_per_second:
            raise InvalidArgument("MPI would not use the shaped links; choose gloo or none")
        if peer in _REMEDIES and not installed[peer]:
            missing = f"{peer} is not installed; `{_REMEDIES[peer]}` adds it"
            if named is not None:
                raise InvalidArgument(missing)
            print(missing, file=sys.stderr)
    return [peer for peer in _REMEDIES if peer in wanted and installed[peer]]


@contextlib.contextmanager
def start_crews(api: str, peers: Sequence[str], placement: Placement) -> Iterator[list[Crew]]:
    """Ours, through that one of the `APIS`, and then each peer's."""
    ranks = str(placement.ranks)
    setting = [ranks, placement.transport, placement.interface, str(placement.gpus)]
    with contextlib.ExitStack() as stack:
        crews = {}
        for library in (APIS[api], *peers):
            script = [*_RANK, library, *setting]
            if library == "mpi":
                commands = [[str(_mpiexec()), "-n", ranks, sys.executable, *script]]
            else:
                commands = stack.enter_context(placement.commands(script))
            name = library if library in peers else "actorcomm"
            crews[library] = stack.enter_context(Crew(name, commands))
        for crew in crews.values():
            for _ in range(placement.ranks):
                crew.name = crew.hear(crew.accept())["name"]
        if "mpi" in crews and placement.uses_tcp:
            crews["mpi"].name += " (shared memory)"
        yield list(crews.values())


def _mpiexec() -> str | None:
    beside_python = os.path.dirname(sys.executable)
    return shutil.which("mpiexec", path=beside_python) or shutil.which("mpiexec")
