"""The checks of what every job needs: the C kernels, shared memory, descriptors and the secret."""

import os
import resource
from collections.abc import Iterator

import numpy as np

import actorcomm as ac
from actorcomm.arrays import loops
from actorcomm.cli.doctor import trial
from actorcomm.cli.doctor.findings import Finding
from actorcomm.cli.doctor.isolation import isolate
from actorcomm.cluster.secret import SECRET_VARIABLE, find_secret, secret_path
from actorcomm.errors import InvalidArgument
from actorcomm.node.launch import descriptors_for
from actorcomm.transports.memory import MemoryFile

PROBE_MIB = 96  # more than a container's /dev/shm usually holds, which must not matter
FEW_DESCRIPTORS = 4096
_TRANSPORT, _MEDIUM = ("shm", "shared memory") if loops.IS_NATIVE else ("tcp", "sockets")


def examine() -> Iterator[Finding]:
    rebuild = "install actorcomm again on this machine, which rebuilds the kernels"
    if loops.IS_NATIVE:
        yield from isolate("C kernels", rebuild, check_kernels)
    else:
        text = f"{loops.NOT_BUILT}, so jobs run on numpy and sockets, which is slower"
        yield Finding("problem", "C kernels", text, loops.HOW_TO_BUILD)
    allow = "free some memory, and let this process call memfd_create"
    yield from isolate("shared memory", allow, check_allocation)
    yield check_descriptors()
    connect = "mend any problem above, and let processes use loopback and Unix sockets"
    yield from isolate(_MEDIUM, connect, check_all_reduce, ranks=2)
    yield check_secret()


def check_kernels() -> Iterator[Finding]:
    trial.check_kernels(np.asarray, np.asarray)
    instructions = loops.INSTRUCTION_SET
    text = f"they agree with numpy, and use {instructions} instructions"
    yield Finding("ok", "C kernels", text, facts={"instruction_set": instructions})


def check_allocation() -> Iterator[Finding]:
    file = MemoryFile()
    written, read = file.map_reserved(PROBE_MIB << 20), file.map_for_reading()
    written[-16:] = token = os.urandom(16)
    if read[-16:] != token:
        raise ac.ActorcommError("two mappings of one memfd hold different bytes")
    yield Finding("ok", "shared memory", f"allocated and mapped {PROBE_MIB} MiB in a memfd")


def check_descriptors() -> Finding:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # A node raises its soft limit itself.
    text, facts = f"a process may open {hard:,} files", {"open_files": hard}
    if hard >= FEW_DESCRIPTORS:
        return Finding("ok", "descriptors", text, facts=facts)
    remedy = f"raise `ulimit -Hn` to {FEW_DESCRIPTORS} or more"
    if hard < descriptors_for(2):
        return Finding("problem", "descriptors", f"{text}, too few for 2 ranks", remedy, facts)
    return Finding("note", "descriptors", f"{text}, which a large job may exceed", remedy, facts)


def check_all_reduce() -> Iterator[Finding]:
    with ac.connect(transport=_TRANSPORT, device="cpu") as comm:
        trial.check_all_reduce(comm, np.asarray, np.asarray)
        if comm.rank == comm.leader:
            yield Finding("ok", _MEDIUM, f"an all-reduce on {comm.size} ranks is right")


def check_secret() -> Finding:
    if os.environ.get(SECRET_VARIABLE):
        return Finding("ok", "secret", f"it comes from {SECRET_VARIABLE}")
    path = os.path.expanduser(secret_path())
    existed = os.path.exists(path)
    try:
        find_secret()
    except InvalidArgument as error:
        cause, _, remedy = str(error).rpartition("; ")
        return Finding("problem", "secret", cause, remedy)
    if existed:
        return Finding("ok", "secret", f"it is in {path}, which is private")
    remedy = "for a job on several hosts, put the same file on each"
    return Finding("note", "secret", f"there was none, so a new one is in {path}", remedy)
