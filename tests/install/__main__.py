"""Builds HEAD's packages, audits them, and installs them in every way into fresh environments."""

import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ("abi3audit", "auditwheel", "build", "cibuildwheel")
NOT_IN_SDIST = {".ci/run", ".gitignore"}


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = list(map(str, command))
    done = subprocess.run(words, env=environment | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def install(name, *requirements, **variables):
    """A new environment's Python."""
    print(f"installing: {name}", flush=True)
    run(sys.executable, "-m", "venv", "--without-pip", name)
    python = Path(name, "bin/python").absolute()
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", *requirements, **variables)
    return python


def audit(tools, sdist, wheel):
    tracked = set(run("git", "-C", "clone", "ls-files").splitlines())
    with tarfile.open(sdist) as archive:
        missing = tracked - NOT_IN_SDIST - {name.partition("/")[2] for name in archive.getnames()}
    assert not missing, f"the sdist lacks {missing}"
    package = {name for name in tracked if name.startswith("actorcomm/") and "/native/" not in name}
    with zipfile.ZipFile(wheel) as archive:
        missing = package - set(archive.namelist())
    assert not missing, f"the wheel lacks {missing}"
    run(tools, "-m", "abi3audit", "--strict", wheel)
    print(" ".join(run(tools, "-m", "auditwheel", "show", wheel).split("\n\n")[0].split()))
    os.chdir("clone")
    print(
        "cibuildwheel builds:",
        *run(tools, "-m", "cibuildwheel", "--print-build-identifiers").split(),
    )
    os.chdir("..")


def check_that_a_compile_error_shows(tools):
    Path("clone/actorcomm/arrays/native/a.c").write_text("#error planted\n")
    try:
        output = run(tools, "-m", "build", "--wheel", "--outdir", "broken", "clone")
    except RuntimeError as error:
        output = str(error)
    assert "#error planted" in output, output
    assert not list(Path("broken").glob("*.whl"))


def main():
    run("git", "clone", "--quiet", ROOT, "clone")
    tools, clone = install("tools", *TOOLS), Path("clone").absolute()
    run(tools, "-m", "build", "--outdir", "dist", clone)  # It builds the wheel from the sdist.
    [sdist], [wheel] = Path("dist").glob("*.tar.gz"), Path("dist").glob("*-cp311-abi3-*.whl")
    audit(tools, sdist, wheel)
    required = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
    ways = {
        "wheel": ("C", [wheel], {}),
        "git": ("C", [f"git+file://{clone}"], {}),
        "no-compiler": ("numpy", [clone], {"CC": "/no/such/compiler"}),
    }
    if sys.version_info < (3, 12):  # The oldest releases have no builds for a later Python.
        ways["oldest"] = ("C", [wheel, *(each.replace(">=", "==") for each in required)], {})
    for name, (kernels, requirements, variables) in ways.items():
        run(install(name, *requirements, **variables), clone / "tests/install/smoke.py", kernels)
    check_that_a_compile_error_shows(tools)
    print("every installation works")


with tempfile.TemporaryDirectory(prefix="actorcomm-") as folder:
    os.chdir(folder)
    main()
