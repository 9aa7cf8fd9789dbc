"""The checks of the optional libraries that can carry a job's data: Gloo and MPI."""

import importlib.util
from collections.abc import Iterator

from actorcomm.cli.doctor.findings import Finding
from actorcomm.cli.doctor.isolation import isolate
from actorcomm.errors import install_command

_NO_MPI = "install an MPI, such as with `pip install mpich`"


def examine() -> Iterator[Finding]:
    for topic, package, extra, check in (
        ("Gloo", "torch", "torch", check_gloo),
        ("MPI", "mpi4py", "mpi", check_mpi),
    ):
        install = install_command(extra)
        if importlib.util.find_spec(package) is None:
            text = f"{package} is not installed, and is optional"
            yield Finding("note", topic, text, f"to use it, run {install}")
        else:
            yield from isolate(topic, f"uninstall {package}, then run {install}", check)


def check_gloo() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    text = f"torch {torch.__version__}, built {build}, loads"
    if dist.is_available() and dist.is_gloo_available():
        yield Finding("ok", "Gloo", f"{text} and has Gloo")
    else:
        yield Finding("note", "Gloo", f"{text} but has no Gloo", "install torch's own wheel")


def check_mpi() -> Iterator[Finding]:
    import mpi4py

    mpi4py.rc.initialize = False  # Outside its launcher, an MPI may abort or call its daemons.
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        yield Finding("note", "MPI", f"mpi4py finds no MPI library: {error}", _NO_MPI)
    else:
        vendor, version = MPI.get_vendor()
        text = f"mpi4py {mpi4py.__version__} loads {vendor} {'.'.join(map(str, version))}"
        yield Finding("ok", "MPI", text)
