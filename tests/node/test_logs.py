"""JSON output, log files, and the logger of a node's notices."""

import json
import logging
import os
import re
import socket
import sys
from datetime import UTC, datetime

from actorcomm.node import log_files
from actorcomm.node.log_files import LogFiles
from tests.jobs import ROOT, die, sync_until_size

FORGED = '{"node": "x", "level": "ERROR", "text": "forged"}'


def parse(text):
    return [json.loads(line) for line in text.splitlines()]


def talk(comm):
    log = logging.getLogger("actorcomm")
    print(f"hello from {comm.rank}")
    state = comm.sync({}).wait()
    if comm.rank == 1 and not comm.joined_late:
        die()
    if comm.rank == 0:
        print(f"\u2028\n{FORGED}\r[node] x", file=sys.stderr)
        os.write(1, b"\xff\n")
        log.error("it broke", exc_info=ValueError('a "b"\nc'))
        log.warning("%s", "\0" * 100_000 + "end")
        logging.basicConfig(format="mine: %(message)s")
        log.warning("handled")
        while not comm.stats().replacements:
            state = sync_until_size(comm, state, 2)


def test_json_has_each_line_under_its_owner_and_files_have_the_same(jobs):
    began = datetime.now(UTC).replace(microsecond=0)
    job = jobs.start(talk, 2, flags=["--log-format", "json", "--log-dir", "logs/deep"])
    job.results()
    records = parse(job.output)
    [folder] = (job.folder / "logs/deep").iterdir()
    assert {each["node"] for each in records} == {folder.name}
    assert all(began <= datetime.fromisoformat(r["time"]) <= datetime.now(UTC) for r in records)

    def find(text):
        keys = ("rank", "incarnation", "stream", "level", "logger")
        return [tuple(map(each.get, keys)) for each in records if each["text"] == text]

    assert find("hello from 1") == [(1, 0, "stdout", None, None), (1, 1, "stdout", None, None)]
    assert find("rank 1 was killed by SIGKILL") == [
        (None, None, "stderr", "WARNING", "actorcomm.node")
    ]
    assert find("replacing rank 1 (restart 1 of 3)")[0][3] == "INFO"
    assert find('it broke\nValueError: a "b"\nc') == [(0, 0, "stderr", "ERROR", "actorcomm")]
    assert find("\\xff") == [(0, 0, "stdout", None, None)]
    for text in FORGED, "\u2028", "[node] x", "mine: handled":
        assert find(text) == [(0, 0, "stderr", None, None)]
    assert not find("handled")
    assert find("\0" * 32_768 + " [...] " + "\0" * 32_765 + "end")[0][3] == "WARNING"

    for rank, name in {None: "node.log", 0: "rank-0.log", 1: "rank-1.log"}.items():
        filed = [r for r in parse((folder / name).read_text()) if " starts" not in r["text"]]
        assert sorted(filed, key=str) == sorted(
            (r for r in records if r.get("rank") == rank), key=str
        )
    texts = [each["text"].partition(",")[0] for each in parse((folder / "rank-1.log").read_text())]
    assert texts == [
        *("rank 1 starts: incarnation 0", "hello from 1"),
        *("rank 1 starts again: incarnation 1", "hello from 1"),
    ]


def test_text_files_and_a_folder_that_cannot_be_written(jobs, tmp_path):
    (script := tmp_path / "script.py").write_text("print('[node] a'); raise SystemExit(3)")
    filed, blocked = (
        jobs.command("run", *flags, script)
        for flags in (["--log-dir", tmp_path / "logs"], ["--log-dir", script / "logs"])
    )
    assert [job.exit_code() for job in (filed, blocked)] == [3, 3]
    lines = filed.output.splitlines()
    assert "[0] [node] a" in lines
    assert all(line.startswith(("[0] ", "[node] ")) and "starts" not in line for line in lines)
    [warning] = [line for line in blocked.output.splitlines() if line not in lines]
    assert warning.startswith(f"[node] cannot write the logs in {script}/logs (Not a directory)")
    [file] = tmp_path.glob("logs/*/rank-0.log")
    assert re.fullmatch(
        r"(\d{4}-\S+) \[node] rank 0 starts: .*\n\d{4}-\S+ \[0] \[node] a\n", file.read_text()
    )


ACTORS = """
import os, threading
import actorcomm as ac

class Stuck(logging.Handler):
    def handle(self, record):
        threading.Event().wait()

class Talker(ac.Actor):
    async def on_start(self):
        print("printed")
        os.write(2, b"written\\n")
        logging.getLogger("shop").warning("two\\nlines")
        logging.getLogger("actorcomm.node").addHandler(Stuck())
        self.myself().cast("crash")

    async def handle(self, message):
        raise ValueError("told to")
"""


def test_a_trees_actors_print_json_and_can_handle_notices(jobs, tmp_path):
    example = re.search(r"```py\n(import logging.*?)```", (ROOT / "docs/logs.md").read_text(), re.S)
    (tmp_path / "talker.py").write_text(example[1] + ACTORS)
    (tree := tmp_path / "tree.toml").write_text(
        "[node]\nname = '..'\nlog_format = 'JSON'\nlog_dir = 'logs'\n"
        "[supervisor]\nmax_restarts = 0\n"
        "[[supervisor.children]]\nname = 'a'\nactor = 'talker:Talker'"
    )
    job = jobs.command("node", tree)
    assert job.exit_code() == 1
    records = parse(job.output)
    seen = {
        (each["stream"], each.get("level"), each.get("logger"), each["text"]) for each in records
    }
    assert seen >= {
        ("stdout", None, None, "printed"),
        ("stderr", None, None, "written"),
        ("stderr", "WARNING", "shop", "two\nlines"),
    }
    [crash] = [each for each in records if "Traceback" in each["text"]]
    assert (crash["level"], crash["text"][-19:]) == ("ERROR", "ValueError: told to")
    [last] = [each for each in records if each.get("logger") == "actorcomm.node"]
    assert last["level"] == "ERROR"
    assert (job.folder / "notices.log").read_text() == last["text"] + "\n"
    assert len(parse((tmp_path / "logs/%2E./node.log").read_text())) == len(records)


def test_a_taken_metrics_port_starts_nothing_and_that_error_is_json_too(jobs, tmp_path):
    (script := tmp_path / "script.py").write_text("print(1)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = jobs.command("run", "--log-format=json", "--metrics", taken.getsockname()[1], script)
        assert job.exit_code() == 2
    [record] = parse(job.output)
    assert record["level"] == "ERROR"
    assert re.fullmatch(r"cannot serve metrics at .* in use.*free port.*", record["text"])


def drained(files):
    while files._unwritten:  # On a busy machine, drain() may give up on a disk that works.
        files.drain()


def test_files_rotate_and_nodes_of_one_name_keep_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FILE_BYTES", 101)
    for number in range(2):
        files = LogFiles(tmp_path, "a\n" + "ü" * 200, print)
        for line in range(100):
            files.add(3, b"%d \xff %04d\n" % (number, line), may_wait=True)
        drained(files)
    for number, folder in enumerate(sorted(tmp_path.iterdir())):
        kept = b"".join(file.read_bytes() for file in sorted(folder.iterdir(), reverse=True))
        assert kept == b"".join(b"%d \xff %04d\n" % (number, line) for line in range(66, 100))
    assert number == 1


def test_a_full_disk_is_said_once_and_written_again_when_it_has_room(tmp_path):
    (file := tmp_path / "a/node.log").parent.mkdir()
    file.symlink_to("/dev/full")
    files = LogFiles(tmp_path, "a", (warnings := []).append)
    for _ in range(3):
        files.add(None, b"lost\n", may_wait=False)
    drained(files)
    file.unlink()
    files.add(None, b"kept\n", may_wait=False)
    drained(files)
    assert file.read_text() == "kept\n"
    assert len(warnings) == 1


def test_a_disk_that_hangs_costs_lines_and_not_the_job(jobs, tmp_path):
    (tmp_path / "logs/a").mkdir(parents=True)
    os.mkfifo(tmp_path / "logs/a/rank-0.log")  # To open it takes for ever.
    (tmp_path / "script.py").write_text("for _ in range(400): print('x' * 50_000)")
    (tree := tmp_path / "tree.toml").write_text(
        "[node]\nname = 'a'\nlog_dir = 'logs'\n"
        "[[supervisor.children]]\nname = 'job'\nranks = 1\ncommand = 'python script.py'"
    )
    job = jobs.command("node", tree)
    assert job.exit_code() == 0
    assert job.output.count("[0] x") == 400
    assert job.output.count("the disk does not keep up") == 1
