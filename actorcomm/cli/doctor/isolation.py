"""Runs a check in other processes, so that a crash or a hang is one more finding."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from actorcomm.cli.doctor.findings import Finding, Level
from actorcomm.cluster.secret import SECRET_VARIABLE
from actorcomm.protocol.failures import name_signal

DEADLINE_S = 120.0  # A first compilation, or NCCL's start on many GPUs, can take most of a minute.
TAIL_BYTES = 400

Check = Callable[..., Iterator[Finding]]


def isolate(
    topic: str,
    remedy: str | None,
    check: Check,
    *arguments: object,
    ranks: int = 0,
    level: Level = "problem",
) -> list[Finding]:
    """What the check yields in a child, or on the `ranks` of a job.

    If it raises, crashes or hangs, the last finding says so, with this topic, remedy and level.
    """
    with tempfile.TemporaryDirectory(prefix="actorcomm-") as folder:
        report = Path(folder, "report")
        report.touch()
        call = json.dumps([str(report), check.__module__, check.__name__, arguments])
        command, environment = ["-m", "actorcomm.cli.doctor.child", call], dict(os.environ)
        if ranks:
            command = ["-m", "actorcomm", "run", f"--ranks={ranks}", "--restarts=0", *command]
            environment[SECRET_VARIABLE] = secrets.token_hex()  # The user's has its own check.
        with open(Path(folder, "log"), "w+b") as log:
            trouble = _run([sys.executable, *command], environment, log)
        records = msgspec.json.Decoder(Finding | str).decode_lines(report.read_bytes())
    findings = [record for record in records if isinstance(record, Finding)]
    # In a job, the first error is the cause of the others.
    if trouble := next((record for record in records if isinstance(record, str)), trouble):
        findings.append(Finding(level, topic, trouble, remedy))
    return findings


def _run(command: list[str], environment: dict[str, str], log: IO[bytes]) -> str | None:
    """What went wrong, if anything."""
    child = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )
    try:
        code = child.wait(DEADLINE_S)
    except subprocess.TimeoutExpired:
        trouble = f"the check hung, and was killed after {DEADLINE_S:g} s"
    else:
        if code == 0:
            return None
        how = f"was killed by {name_signal(-code)}" if code < 0 else f"exited with {code}"
        trouble = f"the check {how}"
    finally:
        child.kill()  # Ranks die with their node.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)  # One that is stuck in a driver may never go.
    log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
    said = log.read().decode(errors="replace").strip()
    return f"{trouble}; its output ends: {said}" if said else trouble
