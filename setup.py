"""Builds the C extension, if a compiler works. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("actorcomm/arrays/native")
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

EXTENSION = Extension(
    "actorcomm.arrays._native",
    sources=sorted(map(str, NATIVE.glob("*.c"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
    py_limited_api=HAS_STABLE_ABI,
    extra_compile_args=[
        "-O3",
        "-g0",
        "-std=gnu11",
        "-ffp-contract=off",  # A fused multiply-add would round unlike other processors.
        "-fno-math-errno",  # A square root that sets errno cannot be vectorised.
        "-Wall",
        "-fvisibility=hidden",
    ],
)


def why_not_buildable() -> str | None:
    """It tries a trivial file, so that an error in our own sources still fails the build."""
    if not sys.platform.startswith("linux"):
        return "it is written for Linux"
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    flags = shlex.split(" ".join(os.environ.get(name, "") for name in ("CFLAGS", "CPPFLAGS")))
    flags += [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.c")
        source.write_text("#include <Python.h>\n#include <linux/futex.h>\n")
        command = [*compiler, *flags, "-shared", "-fPIC", source, "-o", source.with_suffix(".so")]
        try:
            trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"there is no C compiler: {error}"
    return f"{compiler[0]} does not work: {trial.stderr}" if trial.returncode else None


if reason := why_not_buildable():
    print(f"actorcomm goes without its C extension, since {reason}", file=sys.stderr)
    setup()  # The wheel is then py3-none-any, which cibuildwheel and auditwheel refuse.
else:
    # From 3.15 on, the file gets a name that an older Python would not find.
    wheel = {"py_limited_api": f"cp3{sys.version_info.minor}"} if HAS_STABLE_ABI else {}
    setup(ext_modules=[EXTENSION], options={"bdist_wheel": wheel})
