"""ArrayTrainer on GPU ranks, and beside CPU ranks, against torch in one process."""

import contextlib
import re
import time

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays.devices import this_rank
from tests.jobs import ROOT, die
from tests.training import problem

BATCH, CLIP_NORM = 16, 2.0


def train(comm, rule, codec, steps_together, victims, more=None):
    """Each victim dies in turn, inside a step, once all ranks have taken two more together."""
    import cupy

    is_gpu = comm.device != "cpu"
    place, fetch = (cupy.asarray, cupy.asnumpy) if is_gpu else (np.array, np.array)
    # Only the first member's weights count. "w" is not dense.
    start = problem.make_params(seed=comm.rank + comm.joined_late)
    params = {"w": place(start["w"].T.copy()).T, "b": place(start["b"])}
    steps, size = place(np.zeros(1)), 3 if victims else comm.size
    extra = {"together": 0, "history": [], "steps": steps}
    optimizer = getattr(ac.optim, rule)(**problem.RULES[rule])
    options = {"micro_batch": 3, "shuffle": False, "clip_norm": CLIP_NORM, "codec": codec}
    options |= more or {}
    trainer = ac.ArrayTrainer(comm, params, optimizer, global_batch=BATCH, extra=extra, **options)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2 * is_gpu)]
    is_doomed = comm.rank in victims and not comm.joined_late
    for step in trainer.steps(problem.N_SAMPLES, max_steps=100_000):
        for number, indices in enumerate(step):
            if is_doomed and extra["together"] == 2 + 2 * victims.index(comm.rank):
                die()
            with streams[number % 2] if is_gpu else contextlib.nullcontext():
                here = {name: fetch(weights) for name, weights in params.items()}
                gradients, loss = problem.gradients_and_loss(here, indices)
                step.add({name: place(each) for name, each in gradients.items()}, place(loss))
        steps += 1
        extra["history"].append((step.loss, step.grad_norm))
        extra["together"] += len(step.contributors) >= size
        if extra["together"] == steps_together:
            break
        time.sleep(0.05 * (len(step.contributors) < size))
    assert extra["steps"] is steps
    assert fetch(steps).tolist() == [len(extra["history"])]
    weights = {name: fetch(each) for name, each in params.items()}
    return weights, extra["history"], comm.device, comm.joined_late


def assert_identical(results):
    weights, history, *_ = results[0]
    for others, their_history, *_ in results.values():
        assert {name: others[name].tobytes() for name in others} == {
            name: weights[name].tobytes() for name in weights
        }
        assert their_history == history
    return weights, history


def assert_follows_torch(results, rule):
    weights, history = assert_identical(results)
    batches = problem.unshuffled(BATCH, len(history))[: len(history)]
    expected, their_history = problem.train_with_torch(rule, batches, clip_norm=CLIP_NORM)
    np.testing.assert_allclose(history, their_history, rtol=1e-9)
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], rtol=1e-9, atol=1e-12)


def test_gpu_ranks_follow_torch(jobs, gpus):
    results = jobs.start(train, 2, "SGD", None, 9, [], restarts=0, environment=gpus(2)).results()
    assert [device for *_, device, _ in results.values()] == ["cuda:0", "cuda:1"]
    assert_follows_torch(results, "SGD")


def test_state_passes_both_ways_between_cpu_and_gpu_ranks_that_are_killed(jobs, gpus):
    """The first member is the donor: a GPU rank for rank 1, and then rank 1 for that GPU rank."""
    options = {"flags": ["--devices", "0,cpu,1"], "environment": gpus(2)}
    results = jobs.start(train, 3, "AdamW", None, 7, [1, 0], **options).results()
    seats = [(device, is_late) for *_, device, is_late in results.values()]
    assert seats == [("cuda:0", True), ("cpu", True), ("cuda:1", False)]
    assert_follows_torch(results, "AdamW")


@pytest.mark.parametrize("more", [{"zero_stage": 1}, {"zero_stage": 2, "offload": "cpu"}], ids=str)
def test_shards_pass_between_cpu_and_gpu_ranks_that_are_killed(jobs, gpus, more):
    options = {"flags": ["--devices", "0,cpu,1"], "environment": gpus(2)}
    assert_follows_torch(jobs.run(train, 3, "AdamW", None, 4, [0], more, **options), "AdamW")


def test_a_mixed_job_with_a_codec_matches_one_on_cpus(jobs, gpus):
    def run(devices):
        options = {"restarts": 0, "flags": ["--devices", devices], "environment": gpus(2)}
        job = jobs.start(train, 3, "AdamW", "topk:fraction=0.4", 9, [], **options)
        return assert_identical(job.results())

    (mixed, history), (on_cpus, their_history) = run("0,1,cpu"), run("cpu,cpu,cpu")
    np.testing.assert_allclose(history, their_history, rtol=1e-9)
    for name in mixed:
        np.testing.assert_allclose(mixed[name], on_cpus[name], rtol=1e-9)


def is_strict(comm):
    import cupy

    def make(**params):
        return ac.ArrayTrainer(comm, params, ac.optim.SGD(1), global_batch=1)

    memory, row = cupy.zeros((4, 5000), np.float32), cupy.zeros(3)
    for params, complaint in [
        ({"a": row, "b": np.zeros(3)}, "'a' is on the GPU and 'b' on the host"),
        ({"a": cupy.zeros(3, np.float16)}, "float32 or float64"),
        ({"a": cupy.broadcast_to(row, (2, 3))}, "repeats elements"),
        ({"a": memory[1], "b": memory[:, 2]}, "share memory"),
    ]:
        with pytest.raises(ac.InvalidArgument, match=complaint):
            make(**params)
    even, odd = memory[:, ::2], memory[:, 1::2]
    gradients = {"even": cupy.ones(even.shape, np.float16), "odd": cupy.full(odd.shape, 2)}
    for step in make(even=even, odd=odd).steps(2):
        gpu = this_rank.gpu
        crossed = gpu.to_host.bytes + gpu.to_device.bytes
        for _ in step:
            with pytest.raises(ac.InvalidArgument, match=r"\['odd'\] must be on the GPU"):
                step.add({**gradients, "odd": np.ones(odd.shape)}, 0)
            with pytest.raises(ac.InvalidArgument, match="loss must be one number"):
                step.add(gradients, row)
            step.add(gradients, cupy.asarray(1.5))
        assert gpu.to_host.bytes + gpu.to_device.bytes - crossed < 1000
    for step in make(a=np.zeros(3)).steps(1):
        for _ in step:
            with pytest.raises(ac.InvalidArgument, match="must be on the host"):
                step.add({"a": row}, 0)
            step.add({"a": np.ones(3)}, cupy.asarray(2.5))
    return memory.get(), step.loss


def test_arrays_stay_on_their_side_and_those_on_the_wrong_one_are_refused(jobs, gpus):
    memory, loss = jobs.start(is_strict, 1, restarts=0, environment=gpus(1)).results()[0]
    assert np.array_equal(memory, np.tile([-2, -4], (4, 2500)))
    assert loss == 2.5


def adds_on_two_streams(comm):
    """The later stream finishes first, unless it is made to wait."""
    import cupy

    params, gradients = {"w": cupy.zeros(1)}, [cupy.asarray([1.0]), cupy.asarray([5.0])]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in gradients]
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(1), global_batch=2, micro_batch=1)
    for step in trainer.steps(2):
        for number, _ in enumerate(step):
            with streams[number]:
                step.add({"w": gradients[number]}, 0)
            streams[1].synchronize()
    return params["w"].get().tolist()


def test_micro_batches_may_be_added_on_different_streams(jobs, gpus):
    assert jobs.run(adds_on_two_streams, 1, restarts=0, environment=gpus(1)) == {0: [-3]}


def test_digits_learns_on_a_gpu_beside_a_cpu(jobs, gpus):
    script = [ROOT / "examples/digits.py", "--epochs", 2]
    job = jobs.command("run", "-n", 2, "--devices", "0,cpu", *script, environment=gpus(1))
    assert job.exit_code() == 0, job.output
    assert float(re.search(r"\[0\] test accuracy ([\d.]+)%", job.output)[1]) >= 80


def with_every_option(comm, folder):
    import cupy

    place, fetch = (np.array, np.array) if comm.device == "cpu" else (cupy.asarray, cupy.asnumpy)
    params = {name: place(each) for name, each in problem.make_params().items()}
    options = {"reproducible": True, "precision": "fp16", "bucket_bytes": 1, "balance": True}
    options |= {"release_above": 1e-9, "clip_norm": CLIP_NORM, "checkpoint_dir": folder}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.AveragedAdam(), global_batch=BATCH, **options)
    for step in trainer.steps(problem.N_SAMPLES, epochs=2):
        for indices in step:
            here = {name: fetch(weights) for name, weights in params.items()}
            gradients, loss = problem.gradients_and_loss(here, indices)
            gradients["b"][0] *= np.inf if step.index == 2 and 7 in indices % 8 else 1
            step.add({name: place(step.loss_scale * g) for name, g in gradients.items()}, loss)
    with trainer.averaged():
        total = trainer.evaluate(5, lambda indices: params["b"] * len(indices))
    return total.tobytes(), [fetch(each).tobytes() for each in trainer.model_state().values()]


def test_a_mixed_job_has_the_bits_of_one_cpu_rank(jobs, gpus, tmp_path):
    options = {"restarts": 0, "flags": ["--devices", "0,cpu"], "environment": gpus(1)}
    mixed = jobs.run(with_every_option, 2, str(tmp_path / "mixed"), **options)
    options["flags"] = ["--devices", "cpu"]
    alone = jobs.run(with_every_option, 1, str(tmp_path / "alone"), **options)
    assert mixed[0] == mixed[1] == alone[0]


def trains_modules(comm):
    import torch

    from tests.torch.cases import CASES, DATA

    outcomes = {}
    for name, case in CASES.items():
        model, trainer = case.trainer(comm)
        for step in trainer.steps(DATA, max_steps=20):
            for batch in step:
                step.backward(*case.loss(model, *batch))
            trainer.extra.setdefault("history", []).append((step.loss, step.grad_norm))
        state = {key: each.cpu() for key, each in trainer.model_state().items()}
        outcomes[name] = state, trainer.extra["history"]
        torch.use_deterministic_algorithms(False)
    return outcomes


def test_the_torch_trainer_follows_torch_on_real_gpus(jobs, gpus, request):
    if not request.config.getoption("gpu"):
        pytest.skip("the double has no autograd; `make test-gpu` runs this on real GPUs")
    from tests.torch.cases import CASES

    results = jobs.start(trains_modules, 2, restarts=0, environment=gpus(2)).results(timeout=800)
    for name, case in CASES.items():
        case.check([outcomes[name] for outcomes in results.values()])
