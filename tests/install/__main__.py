"""Builds HEAD's packages, audits them, and installs them in every way into fresh environments."""

import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ("abi3audit", "auditwheel", "build", "cibuildwheel")
NOT_IN_SDIST = {".ci/run", ".gitignore"}


def run(*command, cwd=None, **variables):
    words = list(map(str, command))
    done = subprocess.run(
        words, env=os.environ | variables, cwd=cwd, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def install(name, *requirements, **variables):
    """A new environment's Python."""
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
    targets = run(tools, "-m", "cibuildwheel", "--print-build-identifiers", cwd="clone")
    print("cibuildwheel would build", *targets.split())


def check_that_a_compile_error_shows(tools):
    run("git", "clone", "--quiet", "clone", "spoilt")
    Path("spoilt/actorcomm/arrays/native/a.c").write_text("#error planted\n")
    try:
        output = run(tools, "-m", "build", "--wheel", "--outdir", "broken", "spoilt")
    except RuntimeError as error:
        output = str(error)
    assert "#error planted" in output, output
    assert not list(Path("broken").glob("*.whl"))


def check_way(name, kernels, *requirements, **variables):
    smoke = Path("clone/tests/install/smoke.py").absolute()
    run(install(name, *requirements, **variables), smoke, kernels)
    print(f"{name}: works", flush=True)


def main(threads):
    run("git", "clone", "--quiet", ROOT, "clone")
    clone = Path("clone").absolute()
    url, nothing = f"git+file://{clone}", "/no/such/compiler"
    checks = [
        threads.submit(check_way, "git", "C", url),
        threads.submit(check_way, "no-compiler", "numpy", url, CC=nothing),
    ]
    tools = install("tools", *TOOLS)
    checks.append(threads.submit(check_that_a_compile_error_shows, tools))
    run(tools, "-m", "build", "--outdir", "dist", clone)  # It builds the wheel from the sdist.
    [sdist], [wheel] = Path("dist").glob("*.tar.gz"), Path("dist").glob("*-abi3-*.whl")
    checks.append(threads.submit(check_way, "wheel", "C", wheel))
    if sys.version_info < (3, 12):  # The oldest releases have no builds for a later Python.
        required = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
        oldest = [each.replace(">=", "==") for each in required]
        checks.append(threads.submit(check_way, "oldest", "C", wheel, *oldest))
    audit(tools, sdist, wheel)
    if errors := [error for check in checks if (error := check.exception())]:
        raise ExceptionGroup("some installations failed", errors)


for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)
with tempfile.TemporaryDirectory(prefix="actorcomm-") as folder, ThreadPoolExecutor(4) as threads:
    os.chdir(folder)
    main(threads)
