"""A killed process is reported before the kernel has freed its memory, and a living one never."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from actorcomm.node.demise import await_kill

# Its first two threads are the watched ones, and they end when it reads a line.
PROGRAM = """
import sys, threading, time
go = threading.Event()
brief = [threading.Thread(target=go.wait) for _ in range(2)]
lasting = [threading.Thread(target=time.sleep, args=[60], daemon=True) for _ in range(2)]
for thread in brief + lasting:
    thread.start()
print(flush=True)
input()
go.set()
for thread in brief:
    thread.join()
print(flush=True)
sys.exit(int(input()))
"""


@contextlib.contextmanager
def started(program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        yield process


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, None])
def test_nothing_else_is_taken_for_a_kill(number):
    with ThreadPoolExecutor() as pool, started(PROGRAM) as p:
        verdict = pool.submit(await_kill, p.pid)
        p.stdin.write(b"\n")
        p.stdout.readline()
        p.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, p.pid, os.WSTOPPED)
        p.send_signal(signal.SIGCONT)
        p.stdin.write(b"9\n") if number is None else p.send_signal(number)
        # Even a kill may be left to `wait`, if the whole process has gone first.
        assert not verdict.result(60) or number == signal.SIGKILL
        assert p.wait() == (9 if number is None else -number)


def test_a_kill_is_told_before_a_large_process_can_be_reaped():
    """Freeing takes tens of milliseconds, so only a watcher that gets no core can miss it."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 9):
        pytest.skip("threads have pidfds from Linux 6.9")
    large = "ballast = [bytes([1]) * 100_000 for _ in range(2000)]" + PROGRAM

    def verdict_on_a_kill():
        with ThreadPoolExecutor() as pool, started(large) as process:
            verdict = pool.submit(await_kill, process.pid)
            process.kill()
            return verdict.result(60)

    assert any(verdict_on_a_kill() for _ in range(20))
