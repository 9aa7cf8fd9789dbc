"""Jobs on a local Ray cluster of several nodes. It leaves what it saw in `seen.pickle`.

Only tests/ray/test_cluster.py may start it: Ray probes outside addresses, so it needs a network
namespace. Ranks get the functions by value, and find the tests' modules through PYTHONPATH.
"""

import contextlib
import io
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

import actorcomm as ac
from tests.jobs import ROOT, await_mark, die, mark, sync_until_size, until
from tests.training.problem import N_SAMPLES, gradients_and_loss, make_params

HERE, DRIVER = Path.cwd(), os.getpid()
WORKER = {"num_cpus": 2, "num_gpus": 2}
DOOMED_DRIVER = """
import os, signal, ray, actorcomm.ray
driver = os.getpid()
ray.init()
actorcomm.ray.run(lambda: os.kill(driver, signal.SIGKILL) or signal.pause(), 1)
"""
SETTINGS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "enable_worker_prestart": False,
    "enable_metrics_collection": False,
}


def machine():
    return next(each.pid for each in psutil.Process().parents() if each.name() == "raylet")


def machine_of(ray_node):
    return ray_node.all_processes["raylet"][0].process.pid


def whereabouts(comm):
    names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "LOCAL_RANK")
    variables = {name: os.environ[name] for name in names}
    return {"rank": comm.rank, "late": comm.joined_late, "machine": machine(), **variables}


def train(comm):
    params = make_params()
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=0.05), global_batch=16, shuffle=False)
    for step in trainer.steps(N_SAMPLES, epochs=3):
        for indices in step:
            if (comm.rank, step.index) == (0, 5):
                mark(HERE / "in step 5", machine())
                signal.pause()
            step.add(*gradients_and_loss(params, indices))
        print("finished step", step.index)
    return whereabouts(comm) | {"params": params}


def await_replacement(comm):
    state = {"token": os.getpid()}
    if not comm.joined_late:
        state = comm.sync(state).wait()
        comm.barrier().wait()
        mark(HERE / f"met {comm.rank}")
        if comm.rank == 0:
            await_mark(HERE / "met 1")  # Or its death could discard that barrier.
            mark(HERE / "synced", machine())
            signal.pause()
        with contextlib.suppress(ac.MembershipChanged):
            comm.barrier().wait()
    state = sync_until_size(comm, state, 2)
    await_mark(HERE / "voter came")
    return whereabouts(comm) | state


def lose_a_node_without_state(comm):
    comm.barrier().wait()
    if comm.rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
        die()
    comm.all_reduce(1).wait()
    await_mark(HERE / "loss seen")
    raise ValueError("the survivor's own mistake")


def lose_the_only_node():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getppid(), signal.SIGKILL)
        die()
    return os.environ["RANK"], os.environ["WORLD_SIZE"]


def sleep_until_interrupted():
    try:
        os.kill(DRIVER, signal.SIGINT)
        time.sleep(200)
    finally:
        print("tidied")


class Transcript(io.StringIO):
    def write(self, text):
        sys.__stdout__.write(text)
        sys.__stdout__.flush()
        return super().write(text)


class Scenes:
    def __init__(self, cluster):
        self._cluster, self.seen = cluster, {}

    def play(self, name, action, meanwhile=None):
        """Keeps what `action` returns or raises, with its output and what `meanwhile` returns.

        Then Ray must have its resources back, and no node or rank may be left.
        """
        self.output, outcomes, aside = Transcript(), [], None

        def act():
            try:
                outcomes.append(action())
            except (ac.ActorcommError, KeyboardInterrupt) as error:
                outcomes.append(error)

        print("---", name)
        with contextlib.redirect_stdout(self.output), contextlib.redirect_stderr(self.output):
            if meanwhile is None:
                act()
            else:  # Only the main thread may add a Ray node, which dies with its thread.
                threading.Thread(target=act, daemon=True).start()
                aside = meanwhile()
            self.seen[name] = until(lambda: outcomes, name)[0], self.output.getvalue(), aside
        until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
        until(lambda: not ours(), "the nodes and ranks to end")

    def await_output(self, text):
        until(lambda: text in self.output.getvalue(), text)

    def kill(self, identity):
        [node] = [each for each in self._cluster.worker_nodes if machine_of(each) == int(identity)]
        self._cluster.remove_node(node, allow_graceful=False)
        return int(identity)

    def kill_then_add(self):
        killed = self.kill(await_mark("in step 5"))
        self.await_output("[ray] replacing")
        self.await_output("finished step 5")
        return killed, machine_of(self._cluster.add_node(**WORKER))

    def kill_for_good(self):
        self.kill(await_mark("synced"))
        self.await_output("joined with 0 ranks")
        mark("voter came")

    def see_loss(self):
        self.await_output("has ended: the node was killed by SIGKILL")
        mark("loss seen")


def ours():
    found, here = [], os.readlink("/proc/self/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/net") == here:
                found += [word for word in process.cmdline() if "actorcomm.spawning" in word]
    return found


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=SETTINGS)
        for _ in range(2):
            cluster.add_node(**WORKER)
        os.environ["RAY_ADDRESS"] = cluster.address
        scenes, run = Scenes(cluster), ac.ray.run
        example = re.search(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)[1]
        scenes.play("manual", lambda: exec(example, {"__name__": "__main__"}))
        scenes.play(
            "training", lambda: run(train, 4, gpus_per_rank=1, min_ranks=4), scenes.kill_then_add
        )
        scenes.play(
            "stateless",
            lambda: run(lose_a_node_without_state, 2, on_failure="shrink"),
            scenes.see_loss,
        )
        scenes.play("restart", lambda: run(lose_the_only_node, 1, restart_all=True))
        scenes.play("sharing", lambda: run(await_replacement, 2), scenes.kill_for_good)
        scenes.play(
            "too few", lambda: run(train, 2, resources_per_rank={"disk": 1}, join_timeout=1)
        )
        scenes.play("Ctrl-C", lambda: run(sleep_until_interrupted, 1))
        scenes.play("killed", lambda: subprocess.call([sys.executable, "-c", DOOMED_DRIVER]))
        Path("seen.pickle").write_bytes(pickle.dumps(scenes.seen))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
