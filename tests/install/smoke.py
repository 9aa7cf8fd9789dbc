"""Checks an installation without extras, as a user would: `python smoke.py C`, or `numpy`.

It runs the README's job with a kill, the doctor, and each feature whose extra is absent.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"
ACTORCOMM = str(Path(sys.executable).with_name("actorcomm"))
WARNING = "without its C extension"

KILL = """
        if comm.size < 4:
            time.sleep(0.05)
            continue
        if (comm.rank, state["step"], comm.joined_late) == (0, 50, False):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
"""

# What needs each extra: Python's statements, or the flags of `actorcomm run`.
NEEDS = [
    ("cuda12", "with ac.connect(transport='nccl'): pass"),
    ("cuda12", "with ac.connect(device='cuda:0'): pass"),
    ("etcd", "--join etcd://127.0.0.1:1/job"),
    ("metrics", "--metrics 127.0.0.1:0"),
    ("metrics", "ac.TensorBoard('runs')"),
    ("mpi", "with ac.connect(transport='mpi'): pass"),
    ("ray", "ac.ray.run(print, 2)"),
    ("tls", "--listen 127.0.0.1:0 --tls"),
    ("torch", "import actorcomm.torch"),
    ("torch", "with ac.connect(transport='gloo'): pass"),
]


def run(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, text=True, timeout=300, **pipes)
    return done.returncode, done.stdout


def check_job(is_native):
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    killing = example.replace("\n        try:\n", KILL)
    Path("train.py").write_text(f"import os, signal, time\n{killing}")
    code, output = run(ACTORCOMM, "run", "-n", "4", "train.py")
    ends = sorted(re.findall(r"rank \d of .*", output))
    assert ends == [f"rank {rank} of 4 ends at {0.8**100:.1e}" for rank in range(4)], output
    assert (code, "SIGKILL" in output, WARNING in output) == (0, True, not is_native), output


def check_doctor(is_native):
    code, output = run(ACTORCOMM, "doctor")
    assert (code, WARNING in output) == (int(not is_native), not is_native), output
    assert "an all-reduce on 2 ranks is right" in output, output


def check_extras():
    unclear = []
    for extra, use in NEEDS:
        if use.startswith("--"):
            code, output = run(ACTORCOMM, "run", "-n", "1", *shlex.split(use), "train.py")
        else:
            code, output = run(sys.executable, "-c", f"import actorcomm as ac\n{use}")
        if not code or f"'.[{extra}]'" not in output.splitlines()[-1]:
            unclear.append(f"{use}\n{output}")
    assert not unclear, "\n".join(unclear)


if __name__ == "__main__":
    is_native = {"C": True, "numpy": False}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CONFIG_HOME"] = folder
        check_job(is_native)
        check_doctor(is_native)
        check_extras()
