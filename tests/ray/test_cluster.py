"""`actorcomm.ray.run` on a real cluster. One driver plays all scenes: Ray starts slowly."""

import contextlib
import os
import pickle
import re
import signal
import sys
import tempfile

import numpy as np
import psutil
import pytest

import actorcomm as ac
from tests import namespaces
from tests.jobs import Job
from tests.training.problem import gradients_and_loss, make_params, unshuffled

pytestmark = pytest.mark.timeout(400)


def kill_all_in(namespace):
    """It is the test's own, so all that runs there has been started by the test."""
    ours = os.readlink(f"/proc/{namespace.pid}/ns/net")
    assert ours != os.readlink("/proc/self/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/net") == ours and process.pid != namespace.pid:
                process.kill()


@pytest.fixture
def seen(tmp_path):
    if (reason := namespaces.why_unavailable()) is not None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        # Ray's sockets go there, and pytest's folders have too long a path for them.
        temp_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        namespace = namespaces.Namespace(stack)
        namespace.configure("ip", "link set lo up")
        environment = {
            "HOME": temp_dir,
            "RAY_TMPDIR": temp_dir,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # Or the other tests would starve its workers.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Its nodes' address is then 127.0.0.1.
        }
        job = Job(tmp_path)
        program = [sys.executable, "-m", "tests.ray.driver"]
        driver = job.command(environment=environment, host=namespace, program=program)
        stack.callback(driver.wait)
        stack.callback(kill_all_in, namespace)
        assert driver.exit_code(360) == 0, job.output
    return pickle.loads((tmp_path / "seen.pickle").read_bytes())


def test_jobs_on_a_cluster_whose_nodes_are_killed(seen):
    assert seen["manual"][1].endswith("[3, 3]\n")
    check_training(*seen["training"])
    check_a_replacement_beside_the_survivor(*seen["sharing"][:2])
    check_a_job_without_state(*seen["stateless"][:2])
    assert seen["restart"][0] == [("0", "1")], seen["restart"][1]
    check_too_few_resources(seen["too few"][0])
    error, output, _ = seen["Ctrl-C"]
    assert isinstance(error, KeyboardInterrupt)
    assert "[0] tidied\n" in output
    assert seen["killed"][0] == -signal.SIGKILL


def check_training(results, output, machines):
    expected = make_params()
    for batch in unshuffled(16, epochs=3):
        gradients, _ = gradients_and_loss(expected, batch)
        expected = {name: expected[name] - 0.05 * gradients[name] for name in expected}
    for result in results:
        for name, weights in expected.items():
            np.testing.assert_allclose(result["params"][name], weights, rtol=1e-12)

    killed, added = machines
    places = [(each["rank"], each["late"], each["machine"] == added) for each in results]
    assert places == [(2, False, False), (3, False, False), (4, True, True), (5, True, True)]
    assert killed not in [each["machine"] for each in results]
    assert [each["LOCAL_RANK"] for each in results] == ["0", "1", "0", "1"]
    for each in results:
        assert sorted(each["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        assert each["OMP_NUM_THREADS"] == "1"
    assert len(re.findall(r"^\[node\] node 1 .* is lost", output, re.M)) == 1
    assert "[ray] replacing a node of 2 ranks, with 2 CPU and 2 GPU (restart 1 of 3)" in output
    assert "[5] finished step 11\n" in output


def check_a_replacement_beside_the_survivor(results, output):
    survivor, replacement = results
    assert (survivor["rank"], replacement["rank"], replacement["late"]) == (1, 2, True)
    assert survivor["token"] == replacement["token"]
    assert survivor["machine"] == replacement["machine"]
    assert survivor["CUDA_VISIBLE_DEVICES"] == ""
    assert output.count("joined with 0 ranks") == 1


def check_a_job_without_state(error, output):
    assert isinstance(error, ac.JobFailed)
    assert str(error).startswith("rank 1 failed with ValueError: the survivor's own mistake")
    assert "replacing" not in output


def check_too_few_resources(error):
    assert isinstance(error, ac.Unavailable)
    assert "in 1 s, Ray found no place for a node of 1 rank, with 1 CPU and 1 disk" in str(error)
    assert "needs 2 CPU and 2 disk, and the cluster has 2 CPU and 0 disk" in str(error)
