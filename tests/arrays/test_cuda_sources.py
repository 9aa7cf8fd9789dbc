"""Every CUDA kernel through the real NVRTC, which needs no GPU."""

import importlib
import re
from pathlib import Path

import pytest
from cupy.cuda import nvrtc

import actorcomm
from actorcomm.arrays.launch import Kernel

PACKAGE = Path(actorcomm.__file__).parent
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


def all_kernels():
    users = [path for path in sorted(PACKAGE.rglob("*.py")) if "Kernel(" in path.read_text()]
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in users]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value.name: value for value in values if isinstance(value, Kernel)}


KERNELS = all_kernels()


def test_every_kernel_in_the_sources_is_found():
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.cu"))
    assert sorted(re.findall(r"__global__\s+void\s+(\w+)", sources)) == sorted(KERNELS)


@pytest.mark.parametrize(
    ("name", "variant"), [(name, each) for name in KERNELS for each in KERNELS[name].variants]
)
def test_a_kernel_compiles_to_arithmetic_that_rounds_as_the_hosts_does(name, variant):
    kernel = KERNELS[name]
    program = nvrtc.createProgram(kernel.source(), f"{name}.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*kernel.options(variant), *ADDED_BY_CUPY, "-arch=sm_90"])
        finally:
            assert not nvrtc.getProgramLog(program)
        assert nvrtc.getCUBIN(program)
        ptx = nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)
    assert f".entry {name}(" in ptx
    assert not re.findall(r"\S*(?:\.ftz|\.approx|\.full|\bfma\.)\S*", ptx)
    # The assembler may fuse a product and a sum, unless they name their rounding.
    assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)", ptx)
