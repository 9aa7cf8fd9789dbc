"""The double against the real CuPy, which imports without a GPU."""

import functools
import inspect
import re
from pathlib import Path

from tests.doubles.processes import run

HOOKS = {"cupy.traffic", *(f"cupy.cuda.nccl.{n}" for n in ("faults", "calls", "payload_bytes"))}
MODULES = """cupy cupy.linalg cupy.cuda cupy.cuda.compiler cupy.cuda.device cupy.cuda.driver
    cupy.cuda.memory cupy.cuda.nccl cupy.cuda.pinned_memory cupy.cuda.runtime cupy.cuda.stream"""


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def parameters(function):
    """Compiled functions have their signatures in their docstrings."""
    if type(function) is type(public):
        return list(inspect.signature(function).parameters)
    listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
    return [each.partition("=")[0].split()[-1] for each in listed.split(",") if each]


def describe():
    import cupy
    from cupy.cuda import nccl, runtime

    names, constants = set(), {}
    for path in MODULES.split():
        module = functools.reduce(getattr, path.split(".")[1:], cupy)
        for name in public(module):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                names.add(f"{path}.{name}")
            if inspect.isclass(value) and value.__module__.startswith("cupy"):
                names |= {f"{path}.{name}.{member}" for member in public(value)}
            if isinstance(value, int) and module in (nccl, runtime):
                constants[name] = value
    names |= {f"cupy.ndarray.{name}" for name in dir(cupy.ndarray) if name.endswith("__")}
    of_any_python_class = ("__firstlineno__", "__static_attributes__", "__weakref__")
    names -= {f"cupy.ndarray.{name}" for name in of_any_python_class}
    methods = [name for name in public(nccl.NcclCommunicator) if name != "comm"]
    signatures = {name: parameters(getattr(nccl.NcclCommunicator, name)) for name in methods}
    errors = {status: str(nccl.NcclError(status)).partition(" (")[0] for status in range(1, 7)}
    for status in (1, 35, 100, 101, 400, 700, 716):
        errors[f"CUDA {status}"] = str(runtime.CUDARuntimeError(status))
    return cupy.__file__, names, constants, signatures, errors


def test_it_offers_nothing_that_the_real_one_lacks(tmp_path):
    root = str(Path(__file__).parents[2])
    real_file, real_names, *real_tables = run(describe, folder=tmp_path, PYTHONPATH=root)
    file, names, *tables = run(describe, folder=tmp_path)
    assert "doubles" in Path(file).parts
    assert "doubles" not in Path(real_file).parts
    assert names - real_names == HOOKS
    for ours, real in zip(tables, real_tables, strict=True):
        assert ours == {name: real[name] for name in ours}
    (constants, signatures, _), (real_constants, real_signatures, _) = tables, real_tables
    assert {name for name in real_constants if name.startswith("NCCL")} <= set(constants)
    assert set(real_signatures) - set(signatures) == {"commSplit", "initAll"}
