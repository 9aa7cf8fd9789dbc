"""`actorcomm check`."""

import json
import os
import re
import subprocess
import sys

from typer.testing import CliRunner

from actorcomm.cli.commands import app
from actorcomm.config import json_schema
from tests.config.samples import ACTOR, RANKS, project
from tests.jobs import ROOT

MANUAL = (ROOT / "docs/config.md").read_text("utf-8")


def check(*arguments, folder=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", "actorcomm", "check", *arguments],
        capture_output=True,
        encoding="utf-8",
        cwd=folder,
        env=os.environ | environment,
        timeout=60,
    )


def test_the_manuals_example_is_printed_with_its_defaults(tmp_path):
    path = project(tmp_path, re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1])
    (tmp_path / "train.py").write_text(f"open({str(tmp_path / 'started')!r}, 'w')")
    done = check(path)
    assert (done.returncode, done.stderr) == (0, "")
    children = re.findall(r'^( +)- "(\w+)"', done.stdout, re.M)
    depths = [(name, len(indent) // 4) for indent, name in children]
    assert depths == [
        ("counter", 0),
        ("services", 0),
        ("workers", 1),
        ("worker", 2),
        ("trainers", 0),
    ]
    for setting in ("period = 60s", "restarts = 3", "failure_timeout = 10s", "op_timeout = 1800s"):
        assert setting in done.stdout
    assert not (tmp_path / "started").exists()


def test_a_mistake_reads_as_in_the_manual(tmp_path):
    project(tmp_path, ACTOR + 'restart = "transiant"')
    done = check("tree.toml", folder=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == re.search(r"```text\n(.*?)```", MANUAL, re.S)[1]


def test_imports_are_checked_unless_declined(tmp_path):
    path = project(tmp_path, ACTOR.replace("supervisor", "rank"))
    (tmp_path / "my_app.py").write_text("1 / 0")
    done = check(path)
    assert done.returncode == 2
    assert re.fullmatch(r"actorcomm: .*my_app.py, line 1: ZeroDivisionError.*\n", done.stderr)
    declined = CliRunner().invoke(app, ["check", "--no-import", str(path)])
    assert "its actors were not imported" in declined.stdout


def test_the_users_text_stays_text_in_any_locale(tmp_path):
    (folder := tmp_path / "bäume").mkdir()
    (folder / "übung.py").touch()
    text = ACTOR.replace("counter", r"[red]zähler\u001b[2J\n") + RANKS + 'command = "übung.py"'
    path = project(folder, text)
    assert r'- "[red]zähler\x1b[2J\n"' in check(path, LANG="C", LC_ALL="C").stdout
    assert r'- "[red]z\xe4hler\x1b[2J\n"' in check(path, LC_ALL="C", PYTHONUTF8="0").stdout


def test_the_schema():
    assert json.loads(CliRunner().invoke(app, ["check", "--schema"]).stdout) == json_schema()
