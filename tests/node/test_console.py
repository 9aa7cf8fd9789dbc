import os
import subprocess
import sys

from tests.jobs import ACTORCOMM

BAR = "print('10%', end='\\r'); print('20%', end='\\r'); print('note', file=sys.stderr)"


def test_a_bar_is_redrawn_on_a_terminal_and_stays_below_other_lines(tmp_path):
    script = tmp_path / "bar.py"
    script.write_text(f"import sys\n{BAR}")
    screen, terminal = os.openpty()
    subprocess.run([*ACTORCOMM, "run", script], stdout=terminal, stderr=terminal, check=True)
    written = os.read(screen, 10_000).decode()
    os.close(screen)
    os.close(terminal)
    visible = [line.rpartition("\r\x1b[K")[2] for line in written.split("\r\n")]
    assert visible == ["[0] note", "[0] 20%", ""]


def test_the_job_goes_on_when_its_reader_has_gone(tmp_path):
    script = tmp_path / "talker.py"
    script.write_text("for _ in range(50_000): print('a line')\nopen('finished', 'w').close()")
    command = [sys.executable, "-m", "actorcomm", "run", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as node:
        assert node.stdout.readline() == b"[0] a line\n"
        node.stdout.close()
    assert node.returncode == 0
    assert (tmp_path / "finished").exists()
