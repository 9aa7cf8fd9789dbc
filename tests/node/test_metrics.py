"""The Prometheus endpoint of real nodes."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.cluster.addresses import parse_local_port
from tests.jobs import PATIENCE_S, ROOT, await_mark, die, mark, until
from tests.prometheus import fetch

ODD = 'a "b"\n<b>\\n\\ ü} 1'
NODE = ODD.replace("\n", "")  # A node refuses a name that is not printable.
STEPS, BATCH = 12, 6


def address_of(node):
    return node.await_output(r"serving metrics at http://(127.0.0.1:\d+)/metrics")[1]


def train_and_wait(comm):
    class Odd(ac.compression.Encoder):
        def __str__(self):
            return ODD

        def encode(self, values, seed):
            return (values.astype(np.float16),)

        def decode(self, encoded, out):
            out[:] = encoded[0]

    if comm.rank == 1 and not comm.joined_late:
        comm.sync({}).wait()
        await_mark("scraped")
        die()
    state = comm.sync({}).wait()
    while comm.size < 2 or not (comm.joined_late or comm.stats().replacements):
        time.sleep(0.01)
        state = comm.sync(state).wait()
    for _ in range(5):
        comm.all_gather(np.ones(1000)).wait()
    comm.all_reduce(np.ones(1000), algorithm="ring").wait()
    comm.all_reduce(np.ones(4096, np.float32), codec=Odd(), key="x").wait()
    options = {"global_batch": BATCH, "checkpoint_dir": "saved", "checkpoint_every": STEPS}
    trainer = ac.ArrayTrainer(comm, {"w": np.zeros(100)}, ac.optim.SGD(lr=0.1), **options)
    for step in trainer.steps(BATCH, epochs=STEPS):
        for indices in step:
            step.add({"w": np.ones(100)}, 1.0, weight=7 * len(indices))
    if comm.rank == 1:
        await_mark("done")
    comm.barrier().wait()


def test_prometheus_scrapes_a_job_through_a_death(jobs, prometheus):
    job = jobs.prepare(train_and_wait)
    (tree := job.folder / "tree.toml").write_text(
        f"[node]\nname = '{NODE}'\nmetrics = 0\ntrace = 'trace.json'\n[[supervisor.children]]\n"
        f"name = 'job'\nranks = 2\ncommand = {['python', *job.script]}\n"
    )
    address = address_of(job.command("node", tree))
    server = prometheus(address)

    def expect(expression, values, by="rank"):
        deadline = time.monotonic() + PATIENCE_S
        while (found := server.query(expression, by)) != values:
            assert job.node.poll() is None, job.output
            assert time.monotonic() < deadline, (expression, found)
            time.sleep(0.1)

    expect("actorcomm_rank_failures_total", {"0": 0, "1": 0})
    mark(job.folder / "scraped")
    expect('actorcomm_waiting_for{rank="0"} and on(rank) actorcomm_steps_total', {"1": 1}, "peer")
    expect("actorcomm_steps_total", {"0": STEPS, "1": STEPS})
    expect("count by (operation) (actorcomm_wait_seconds > 0)", {"barrier()": 1}, "operation")
    for name in "failures_total", "restarts_total", "incarnation":
        expect(f"actorcomm_rank_{name}", {"0": 0, "1": 1})
    expect("resets(actorcomm_rank_failures_total[5m])", {"0": 0, "1": 0})
    expect("actorcomm_peer_failures_total", {"0": 1, "1": 0})
    expect('actorcomm_lost_seconds_total{rank="0"} > bool 0', {"0": 1})
    expect("sum by (state) (actorcomm_rank_state) > 0", {"running": 2}, "state")
    expect("sum(actorcomm_samples_total)", {None: STEPS * BATCH})
    expect("max(actorcomm_job_tokens_total)", {None: 7 * STEPS * BATCH})
    expect("max(actorcomm_checkpoint_step)", {None: STEPS})
    expect('actorcomm_operation_calls_total{operation="all_gather"}', {"0": 5, "1": 5})
    expect('actorcomm_algorithm_bytes_total{algorithm="ring"}', {"0": 8000, "1": 8000})
    expect("actorcomm_link_sent_bytes_total >= bool 8000", {"0": 1, "1": 1}, "peer")
    expect('actorcomm_memory_bytes{kind="parameters"}', {"0": 800, "1": 800})
    expect(
        "actorcomm_codec_input_bytes_total / actorcomm_codec_output_bytes_total", {ODD: 2}, "codec"
    )
    expect("actorcomm_node_info", {NODE: 1}, "node")
    expect("min_over_time(up[5m])", {None: 1})

    page = fetch(f"http://{address}/metrics")
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=page.encode(), capture_output=True
    )
    assert (lint.returncode, lint.stdout, lint.stderr) == (0, b"", b"")
    assert set(re.findall(r"^# TYPE actorcomm_(\w+)", page, re.M)) == {
        name for name in documented() if not name.startswith("gpu_")
    }
    mark(job.folder / "done")
    job.results()
    assert "SIGKILL" in (job.folder / "trace.json").read_text()


def documented():
    cells = re.findall(r"^\| (`[^|]*)", (ROOT / "docs/metrics.md").read_text(), re.M)
    return set(re.findall(r"`(\w+)`", "".join(cells)))


def test_a_gpus_figures_are_there_as_far_as_they_are_known():
    from types import SimpleNamespace

    from actorcomm.node.metrics import collector
    from actorcomm.telemetry.counts import Transfers
    from actorcomm.telemetry.figures import Gpu

    assert set(collector.HELP) == documented()
    stats = SimpleNamespace(
        **{"to_host": Transfers(), "to_device": Transfers(), "memory": {}, "memory_pressure": None},
        **{"bytes_paged_in": 0, "bytes_paged_out": 0, "gpu": Gpu("0000:3b:00.0", None, 5, 8, 61)},
    )
    figures = {name: value for name, value, _ in collector._of_hardware(stats) if "gpu" in name}
    assert figures == {
        "gpu_utilisation_ratio": None,
        "gpu_memory_used_bytes": 5,
        "gpu_memory_capacity_bytes": 8,
        "gpu_temperature_celsius": 61,
    }


FAILS_ONCE = """
import os, sys, time
if os.environ["ACTORCOMM_INCARNATION"] == "0":
    while os.environ["RANK"] == "0" or not os.path.exists("fail"):
        time.sleep(0.02)
    sys.exit(3)
while not os.path.exists("done"):
    time.sleep(0.02)
"""


def is_cut_off(connection):
    connection.settimeout(60)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


def test_stuck_scrapers_hold_up_neither_a_restart_nor_another_scraper_nor_the_end(jobs, tmp_path):
    (script := tmp_path / "script.py").write_text(FAILS_ONCE)
    job = jobs.command("run", "-n", 2, "--restart-all", "--metrics", 0, script)
    address = address_of(job.node)
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stuck = stack.enter_context(socket.create_connection(parse_local_port("", address)))
            stuck.sendall(b"GET /metrics HTTP/1.1\r\nHost:")
        mark(job.folder / "fail")
        wanted = {f'actorcomm_rank_restarts_total{{rank="{rank}"}} 1.0' for rank in (0, 1)}
        wanted |= {f'actorcomm_rank_failures_total{{rank="{rank}"}} {rank}.0' for rank in (0, 1)}
        until(lambda: time.sleep(0.05) or wanted <= set(fetch(f"http://{address}").splitlines()))
        assert "heartbeat" not in fetch(f"http://{address}")  # They never connect.
        mark(job.folder / "done")
        job.results()


def test_connections_have_limits(monkeypatch):
    from actorcomm.node.metrics import server

    class Nothing:
        def collect(self):
            return []

    monkeypatch.setattr(server, "POLL_S", 0.02)
    monkeypatch.setattr(server, "CONNECTION_S", 1000)
    with contextlib.ExitStack() as stack:
        listener = socket.create_server(("127.0.0.1", 0))
        serving = stack.enter_context(server.Server(listener, Nothing()))
        serving.start()
        stack.callback(serving.shutdown)

        def call():
            return stack.enter_context(socket.create_connection(listener.getsockname()))

        oldest, second, *_ = [call() for _ in range(server.MAX_CONNECTIONS + 1)]
        assert is_cut_off(oldest)
        second.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert second.recv(12, socket.MSG_WAITALL) == b"HTTP/1.0 200"
        monkeypatch.setattr(server, "CONNECTION_S", 0.05)
        assert is_cut_off(call())


def test_a_missing_library_starts_nothing_and_matters_only_if_asked_for(jobs, tmp_path):
    (script := tmp_path / "script.py").write_text("open('started', 'w')")
    bare = (
        "import sys; sys.modules['prometheus_client'] = None; "
        "from actorcomm.__main__ import main; main()"
    )
    program = [sys.executable, "-c", bare]
    job = jobs._new_job()
    assert job.command("run", "--metrics", 0, script, program=program).exit_code() == 2
    assert "pip install '.[metrics]'" in job.output
    assert not Path(job.folder / "started").exists()
    assert job.command("run", script, program=program).exit_code() == 0


def test_addresses():
    given = {"9400": "127.0.0.1:9400", ":0": "127.0.0.1:0", "[::]:1": "[::]:1", "a:2": "a:2"}
    assert {text: str(parse_local_port("--metrics", text)) for text in given} == given
    for text in "", "lab-0", "lab-0:", "65536", "-1", "::1", "[::1]", "a b:1", "9" * 5000:
        with pytest.raises(ac.InvalidArgument, match="--metrics takes PORT or HOST:PORT"):
            parse_local_port("--metrics", text)
