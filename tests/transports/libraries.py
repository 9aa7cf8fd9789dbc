"""What any library that carries payloads must do. Each check runs on real ranks."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays.dtypes import by_name
from tests.comm.conformance import COMBINE
from tests.jobs import ROOT

INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def check_every_collective(comm, name, length=1001):
    size, me = comm.size, comm.index
    rows = np.arange(size * size * length, dtype=np.float32).reshape(size, size, length)
    x, total = rows[me], rows.sum(0)
    x.flags.writeable = False
    for operation, expected in [
        (comm.all_reduce(x), total),
        (comm.reduce(x, comm.members[1]), total if me == 1 else None),
        (comm.reduce_scatter(x), total[me : me + 1]),
        (comm.broadcast(x, comm.members[1]), rows[1]),
        (comm.all_gather(x), rows),
        (comm.all_to_all(list(x)), rows[:, me]),
    ]:
        assert np.array_equal(operation.wait(), expected)
        assert operation.algorithm == name


def check_edge_values(comm):
    """Integers wrap, NaN wins wherever it stands, and 16-bit floats are rounded once."""
    for name in INTEGERS:
        noise = np.random.default_rng(0).bytes(comm.size * 8 * 300)
        rows = np.frombuffer(noise, name).reshape(comm.size, -1)
        for op, combine in COMBINE.items():
            got = comm.all_reduce(rows[comm.index], op).wait()
            assert np.array_equal(got, functools.reduce(combine, rows)), (name, op)
    for name in ("float32", "float64"):
        for op in COMBINE:
            x = np.where(np.arange(300) % comm.size == comm.index, np.nan, 1).astype(name)
            assert np.isnan(comm.all_reduce(x, op).wait()).all(), (name, op)
    for name, big in (("float16", 2048), ("bfloat16", 256)):
        x = np.where(np.arange(300) % comm.size == comm.index, big, 1).astype(by_name(name))
        expected = np.float32(big + comm.size - 1).astype(x.dtype)
        assert (comm.all_reduce(x).wait() == expected).all(), name


def check_mismatch(comm):
    with pytest.raises(ac.Mismatch, match="rank 1"):
        comm.all_reduce(np.ones(5 + (comm.rank == 1))).wait()
    assert comm.all_reduce(np.ones(5)).wait().tolist() == [comm.size] * 5


def check_all(comm, name):
    check_every_collective(comm, name)
    check_edge_values(comm)
    check_mismatch(comm)
    if comm.rank in (0, 2):
        with comm.group([2, 0]) as pair:
            check_every_collective(pair, name)
    comm.barrier().wait()


ALONE = """
import sys

transport, hidden = sys.argv[1:]

class Hider:
    def find_spec(name, path, target=None):
        if name == hidden:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Hider)
import actorcomm as ac, numpy as np

assert not {"torch", "mpi4py"} & set(sys.modules)
try:
    with ac.connect(transport=transport) as comm:
        print(comm.all_reduce(np.arange(3)).wait())
except ac.ActorcommError as error:
    print(type(error).__name__, error)
"""


def run_alone(transport, hidden="", **environment):
    """What a job of one prints: its sum, or the error of its connect()."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, "-c", ALONE, transport, hidden]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
