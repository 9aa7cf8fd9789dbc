import contextlib
import os
import subprocess

import pytest

from tests.jobs import ACTORCOMM, until

BAR = "print('10%', end='\\r'); print('20%', end='\\r'); print('note', file=sys.stderr)"


def test_a_bar_is_redrawn_on_a_terminal_and_stays_below_other_lines(tmp_path):
    script = tmp_path / "bar.py"
    script.write_text(f"import sys\n{BAR}")
    screen, terminal = os.openpty()
    subprocess.run([*ACTORCOMM, "run", script], stdout=terminal, stderr=terminal, check=True)
    os.close(terminal)
    written = b""
    with contextlib.suppress(OSError):  # It may come in parts, and its end is an error.
        while part := os.read(screen, 10_000):
            written += part
    os.close(screen)
    visible = [line.rpartition("\r\x1b[K")[2] for line in written.decode().split("\r\n")]
    assert visible == ["[0] note", "[0] 20%", ""]


def test_the_job_goes_on_when_its_reader_has_gone(tmp_path):
    script = tmp_path / "talker.py"
    script.write_text("for _ in range(50_000): print('a line')\nopen('finished', 'w').close()")
    command = [*ACTORCOMM, "run", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as node:
        assert node.stdout.readline() == b"[0] a line\n"
        node.stdout.close()
    assert node.returncode == 0
    assert (tmp_path / "finished").exists()


SPAMMER = """
import os, threading, time
import actorcomm as ac
with ac.connect() as comm:
    if comm.rank == 0:
        threading.Thread(target=print, args=["line\\n" * 100_000]).start()
        time.sleep(0.5)
    comm.barrier().wait()
    if comm.rank == 1:
        os.kill(os.getpid(), 9)
    comm.sync().wait()
    open("recovered", "w").close()
"""


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_reader_that_pauses_holds_up_neither_a_recovery_nor_a_stop(tmp_path, is_stopped):
    (tmp_path / "spammer.py").write_text(SPAMMER)
    command = [*ACTORCOMM, "run", "-n2", "spammer.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as node:
        until((tmp_path / "recovered").exists)
        if is_stopped:
            node.terminate()
            assert node.wait(60) == 143
        else:
            lines = node.stdout.read().splitlines()
            assert lines.count(b"[0] line") == 100_000
            assert b"[node] rank 1 was killed by SIGKILL" in lines
