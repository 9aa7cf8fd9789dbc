"""Scripts that were written for torchrun."""

import os
import signal
import sys
import time

import numpy as np

import actorcomm as ac
from tests.jobs import await_mark, die, mark

NAMES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"]
DDP = """
import os, signal, torch, torch.distributed as dist, actorcomm.torch

dist.init_process_group("gloo")
groups = None, dist.new_group(backend="actorcomm")
rank, model, first = dist.get_rank(), torch.nn.Linear(1, 1, bias=False), 0
torch.nn.init.ones_(model.weight)
if os.path.exists("saved"):
    first, weights = torch.load("saved")
    model.load_state_dict(weights)
print("begins at", first)
for step in range(first, 10):
    if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (6, 0, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    [gradient] = torch.autograd.grad(model(torch.tensor([step + 10.0 * rank])), model.weight)
    dist.all_reduce(gradient, group=groups[step % 2])
    model.weight.data -= gradient
    if step == 3 and rank == 0:
        torch.save((step + 1, model.state_dict()), "saved")
print("ends with", model.weight.item())
dist.destroy_process_group()
"""


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def place():
    return [int(os.environ[name]) for name in NAMES]


def tell_variables():
    return place(), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]


def test_ranks_get_torchruns_variables_and_not_those_of_an_outer_launcher(jobs):
    outer = {"RANK": "7", "WORLD_SIZE": "9", "MASTER_ADDR": "elsewhere", "MASTER_PORT": "1"}
    job = jobs.start(tell_variables, [2, 0, 1], environment=outer)
    results = job.results()
    assert [each[0] for each in results.values()] == [
        [0, 3, 0, 2, 0, 2],
        [1, 3, 1, 2, 0, 2],
        [2, 3, 0, 1, 1, 2],
    ]
    [(host, port)] = {each[1:] for each in results.values()}
    assert host == "127.0.0.1"
    assert port != "1"


def test_a_torch_script_on_two_hosts_resumes_from_its_own_checkpoint(jobs, network, tmp_path):
    (script := tmp_path / "train.py").write_text(DDP)
    first, second = network(2)
    job, flags = jobs.prepare(place), ["--restart-all", "--start-ranks", 2, script]
    job.environment = {"GLOO_SOCKET_IFNAME": "eth0"}
    for host, way in ((first, "--listen"), (second, "--join")):
        job.command("run", way, first.address, *flags, host=host)
    assert job.exit_code() == 0, job.output
    total = sum(2 * step + 10 for step in range(10))
    for rank in (0, 1):
        assert f"[{rank}] begins at 4\n" in job.output
        assert f"[{rank}] ends with {1.0 - total}\n" in job.output
    assert "starting all ranks again (restart 1 of 3)" in job.output


HASTY_NODE = (
    "import actorcomm.node.ranks as ranks, runpy; ranks.LINGERING_S = 0; "
    "runpy.run_module('actorcomm', run_name='__main__')"
)


def test_the_flag_is_suggested_for_ranks_that_may_wait_in_vain(jobs):
    code = "import os, time; os.environ['RANK'] == '1' and os._exit(3); time.sleep(90)"
    job = jobs.prepare(place)
    (job.folder / "wait.py").write_text(code)
    node = job.command("run", "-n", 2, "wait.py", program=[sys.executable, "-c", HASTY_NODE])
    node.await_output("(?s)rank 1 exited with code 3.*add --restart-all")


def fail_or_hang():
    if os.environ["RANK"] == "1":
        await_mark(f"deaf-{attempt()}")
        sys.exit(7)
    signal.signal(signal.SIGTERM, lambda *_: print("got SIGTERM") or mark(f"heard-{os.getpid()}"))
    mark(f"deaf-{attempt()}")
    while True:
        time.sleep(1)


# A rank's time to end begins once its handler has run, which a busy machine may put off.
FAIR_NODE = """
import asyncio, os, runpy, actorcomm.node.ranks as ranks

async def kill_after(seconds, process, kill_after=ranks._kill_after):
    while not (process.is_gone or os.path.exists(f"heard-{process.pid}")):
        await asyncio.sleep(0.005)
    await kill_after(seconds, process)

ranks._kill_after = kill_after
runpy.run_module("actorcomm", run_name="__main__")
"""


def test_the_others_are_stopped_and_the_last_failure_is_the_jobs(jobs):
    job, flags = jobs.prepare(fail_or_hang), ["--restarts", 1, "--restart-all", "--shutdown", 0.3]
    job.add_node(2, *flags, program=[sys.executable, "-c", FAIR_NODE])
    assert job.exit_code() == 7, job.output
    assert job.output.count("[0] got SIGTERM") == 2
    assert "do not start again: --restarts is 1" in job.output
    assert job.output.endswith("First cause first:\n[node]   rank 1 exited with code 7\n")


def heal_and_then_lose_all(comm):
    state = comm.sync({"step": 0}).wait()
    if attempt() == 0:
        if comm.rank == 1 and not comm.joined_late:
            die()
        while state["step"] == 0:
            try:
                newcomers = comm.all_reduce(int(comm.joined_late)).wait()
            except ac.MembershipChanged:
                newcomers = 0
            state = comm.sync({"step": newcomers}).wait()
        mark(f"healed-{comm.rank}")
        await_mark(f"healed-{1 - comm.rank}")
        die()
    comm.send(np.arange(3) + comm.rank, 1 - comm.rank).wait()
    return comm.joined_late, comm.all_reduce(comm.recv().wait()).wait().tolist()


def test_a_job_with_state_heals_in_place_and_starts_again_only_when_all_are_lost(jobs):
    job = jobs.start(heal_and_then_lose_all, 2, flags=["--restart-all"])
    assert job.results() == {0: (False, [1, 3, 5]), 1: (False, [1, 3, 5])}
    assert job.output.index("replacing rank 1") < job.output.index("starting all ranks again")


def run_until_told():
    mark(f"{attempt()}-{os.environ['RANK']}", place())
    await_mark("end")


def test_the_ranks_are_numbered_anew_when_a_node_goes_and_when_one_comes(jobs):
    flags = ["--restart-all", "--min-ranks", 2]
    job = jobs.prepare(run_until_told)
    founder = job.add_node(
        1, "--listen", "127.0.0.1:0", "--start-ranks", 4, "--restarts", 1, *flags
    )
    job.address = f"127.0.0.1:{founder.port}"
    heir = job.join(1, "--listen", "127.0.0.1:0", *flags)
    job.join(2, *flags)
    assert await_mark(job.folder / "0-3") == "[3, 4, 1, 2, 2, 3]"
    founder.kill()
    assert await_mark(job.folder / "1-2") == "[2, 3, 1, 2, 1, 2]"
    job.address = f"127.0.0.1:{heir.port}"
    job.join(1, *flags)
    assert await_mark(job.folder / "2-3") == "[3, 4, 0, 1, 2, 3]"
    (job.folder / "end").touch()
    assert job.exit_codes() == [-signal.SIGKILL, 0, 0, 0], job.output
