"""`checkpoint()` and `connect(restore=...)`, on simulated ranks and on real ones."""

import errno
import fcntl
import gc
import itertools
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import actorcomm as ac
from actorcomm import storage
from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import by_name
from actorcomm.storage import Checkpoint, Draft
from actorcomm.testing import Kill, Link, Network, inject, simulate, sleep
from tests import namespaces
from tests.jobs import PATIENCE_S
from tests.storage.samples import exactly, flip, visible

TOP_2 = {"codec": "topk:k=2", "key": "w"}
VERSION_1 = Path(__file__).parent.parent / "storage/version-1"


def gradient(rank, step):
    return np.random.default_rng([rank, step]).integers(-99, 99, 12).astype(float)


def owed(comm, op="sum", key="w"):
    """All that the residuals hold, by sending all of it."""
    return comm.all_reduce(np.zeros(12), op, codec="topk:fraction=1", key=key).wait()


def save_steps(folder, steps, ranks=3, **options):
    def job(comm):
        paths = []
        for step in steps:
            comm.all_reduce(gradient(comm.rank, step), **TOP_2).wait()
            paths.append(comm.checkpoint(folder, {"step": step}, **options).wait())
        return paths

    return simulate(job, ranks).values[0]


def restore(folder, ranks=3, **options):
    return simulate(lambda comm: comm.restored, ranks, restore=folder, **options).values


def refusal(folder, ranks=3):
    """The error that all ranks must get, after which they can still connect."""

    def job():
        with pytest.raises(ac.CheckpointError) as caught, ac.connect(restore=folder):
            pass
        with ac.connect() as comm:
            return comm.all_gather_list(str(caught.value)).wait()

    texts = simulate(job, ranks).values[0]
    assert texts == texts[:1] * ranks
    return texts[0]


def is_whole(path):
    checkpoint = Checkpoint(path)
    return all(checkpoint.read(part) for part in checkpoint.manifest.parts)


# Going on where the job stopped


def train(comm, folder, until, crashes=False):
    state = comm.restored.state if comm.restored else {"step": 0, "weights": np.zeros(12)}
    pair = comm.group([0, 1]) if comm.rank < 2 else None
    while (state := comm.sync(state).wait())["step"] < until:
        own = gradient(comm.rank, state["step"]) + state["weights"] / 7
        own = pair.all_reduce(own, **TOP_2).wait() if pair else own
        total = comm.all_reduce({"g": own}, "mean", **TOP_2).wait()["g"]
        state = {"step": state["step"] + 1, "weights": state["weights"] - total}
        saving = comm.checkpoint(folder, state)
        for actor in ("compressor", "communicator", "heartbeat") * 2 * crashes:
            comm.tree[actor].kill()
            sleep(30e-6 * state["step"])
        saving.wait()
    return state["weights"].tobytes()


def test_a_restored_run_has_the_bits_of_an_unbroken_one_whichever_actors_crash(tmp_path):
    unbroken = simulate(lambda comm: train(comm, tmp_path / "a", 6), 3).values
    simulate(lambda comm: train(comm, tmp_path / "b", 3, crashes=True), 3)
    rest = simulate(lambda comm: train(comm, tmp_path / "b", 6), 3, restore=tmp_path / "b")
    assert rest.values == unbroken
    assert [name[:6] for name in visible(tmp_path / "b")] == ["000004", "000005", "000006"]


def test_the_step_goes_on_and_names_the_checkpoints(tmp_path):
    async def job():
        async with ac.connect(restore=tmp_path if ac.has_checkpoint(tmp_path) else None) as comm:
            for _ in range(4):
                await comm.sync({"n": 1})
            return comm.restored, await comm.checkpoint(tmp_path)

    (nothing, first), (restored, second) = (simulate(job, 2).values[1] for _ in range(2))
    assert nothing is None
    assert (restored.path, restored.state, restored.members) == (first, None, (0, 1))
    [third] = save_steps(tmp_path, [2], 2)
    names = [path.name[:-9] for path in (first, second, third)]
    assert names == ["000001-view1-step3", "000002-view1-step7", "000003-view1-step2"]
    assert restore(tmp_path)[0].step == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_as_much_is_owed_at_any_size_and_with_other_ranks(tmp_path, ranks):
    def first(comm):
        if comm.rank == 1:
            inject(Kill(1))
        comm.sync().wait()
        own, debts = gradient(comm.rank, 0), {}
        for op in ("sum", "mean"):
            sent = comm.all_reduce(own, op, codec="topk:k=2", key=op).wait()
            debts[op] = comm.all_reduce(own, op).wait() - sent
        comm.checkpoint(tmp_path).wait()
        return debts

    def second(comm):
        assert comm.restored.members == (0, 2, 3)
        return {op: owed(comm, op, op) for op in ("sum", "mean")}

    debts, paid = simulate(first, 4).values[0], simulate(second, ranks, restore=tmp_path).values[0]
    for op, debt in debts.items():
        assert np.abs(debt).sum() > 100
        np.testing.assert_allclose(paid[op], debt, atol=1e-12)


def test_a_groups_residuals_wait_for_it_or_are_dropped_aloud(tmp_path, caplog):
    def first(comm):
        with comm.group([comm.rank]):
            pass
        group, own = comm.group([2, 0, 1]), gradient(comm.rank, 0)
        sent = group.all_reduce(own, **TOP_2)
        with pytest.raises(ac.InvalidArgument, match=r"pending in the group \(2, 0, 1\)"):
            comm.checkpoint(tmp_path)
        debt = group.all_reduce(own).wait() - sent.wait()
        comm.checkpoint(tmp_path).wait()
        return debt

    def third(comm):
        assert comm.restored.groups == ((2, 0, 1),)
        return owed(comm.group(comm.restored.groups[0]))

    debt = simulate(first, 3).values[0]
    simulate(lambda comm: comm.checkpoint(tmp_path).wait(), 3, restore=tmp_path)
    assert simulate(third, 3, restore=tmp_path).values[1].tolist() == debt.tolist()
    assert not caplog.text
    assert restore(tmp_path, 2)[0].groups == ()
    assert sorted(re.findall(r"residuals of rank (\d) .* are dropped", caplog.text)) == [*"012"]


def figures(comm):
    comm.barrier().wait()
    measured = dict(comm._channel._party.planner.network.measured)
    comm.barrier().wait()  # A rank that left would end the view, and the planner with it.
    return measured


@pytest.fixture
def surveyed(tmp_path):
    """What the job and a group have measured before their checkpoint."""

    def job(comm):
        both = comm, comm.group([3, 2, 1, 0])
        for each in both * 3:
            each.all_reduce(np.ones(1 << 14)).wait()
        comm.checkpoint(tmp_path).wait()
        return [*map(figures, both)]

    measured = simulate(job, [2, 2], network=Network(between=Link(1e-3, 5e6))).values[0]
    assert [round(each[0, 1].bandwidth, -6) for each in measured] == [5e6, 5e6]
    return measured


def test_link_costs_come_back_only_in_the_same_layout(tmp_path, surveyed, monkeypatch):
    def job(comm):
        return [figures(comm), figures(comm.group([3, 2, 1, 0]))]

    def found(ranks, **options):
        return [*simulate(job, ranks, restore=tmp_path, **options).values.values()]

    assert found([2, 2]) == [surveyed] * 4
    assert found([1, 3]) == found([2, 2], transport="tcp") == [[{}, {}]] * 4
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert found([2, 2]) == [[{}, {}]] * 4


def test_a_replacement_restores_nothing_and_all_plan_alike(tmp_path, surveyed):
    def job(comm):
        early = comm.group([3, 2, 1, 0]) if comm.rank == 0 else None
        state = comm.sync({"is_restored": comm.restored is not None, "n": 0}).wait()
        if comm.rank == 2 and not comm.joined_late:
            shutil.rmtree(tmp_path)
            inject(Kill(2))
        while state["n"] < 3:
            sleep(0.2)
            state = comm.sync(state | {"n": state["n"] + 1}).wait()
        seen = [figures(comm), figures(early or comm.group([3, 2, 1, 0]))]
        return comm.restored is not None, state["is_restored"], seen

    values = simulate(job, [2, 2], restore=tmp_path).values
    assert values == {rank: (rank != 2, True, [{}, {}]) for rank in range(4)}


def test_a_job_of_one_with_a_home_and_a_strange_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "~/Prüfpunkte 点/\udcff"
    with ac.connect() as comm:
        comm.all_reduce(gradient(0, 0), **TOP_2)._seen = True
        path = comm.checkpoint(name, {1: np.arange(3)}, keep=None).wait()
        debt = owed(comm)
    assert path.parent == tmp_path / name[2:]
    with ac.connect(restore=Path(name)) as comm:
        assert exactly(comm.restored.state) == exactly({1: np.arange(3)})
        with pytest.raises(ac.InvalidArgument, match="holds the error feedback of"):
            comm.all_reduce(np.ones(3), **TOP_2)
        assert owed(comm).tolist() == debt.tolist() != [0] * 12


def state_of_version_1():
    return {
        "arrays": [np.arange(6, dtype="f4").reshape(2, 3), np.ones((), by_name("bfloat16"))],
        "more": (np.zeros((0, 2), "i8"), np.array([1 + 2j]), np.float16(3)),
        7: [None, True, -(1 << 70), 0.1, float("inf"), 1j, "é", b"\0\xff"],
    }


def test_version_1_stays_readable():
    """Never write this checkpoint again: users have ones like it."""

    def job(comm):
        found, group = comm.restored, comm.group([1, 0])
        debts = owed(comm, "mean").tolist(), owed(group).tolist()
        return exactly(found.state), found.step, found.members, found.groups, debts

    debts = [*np.arange(10) * 1.5, 0, 0], [*np.arange(10) * 3, 0, 0]
    expected = exactly(state_of_version_1()), 5, (0, 1), ((1, 0),), debts
    assert simulate(job, [1, 1], restore=VERSION_1).values == {0: expected, 1: expected}


# Damage


def test_damage_to_any_one_file_takes_all_ranks_to_the_checkpoint_before(tmp_path, caplog):
    before, last = save_steps(tmp_path, [1, 2])
    files = sorted(last.iterdir())
    assert len(files) == 6
    for file, ranks in zip(files, itertools.cycle([3, 3, 2])):
        caplog.clear()
        flip(file)
        found = [(r.path, r.state, r.skipped) for r in restore(tmp_path, ranks).values()]
        assert found == [(before, {"step": 1}, (last,))] * ranks
        [warning] = caplog.records
        assert str(file) in warning.message
        assert warning.message.endswith(f"falling back to {before}")
        flip(file)


def test_a_checkpoint_that_was_found_damaged_is_not_one_of_those_kept(tmp_path):
    before, last = save_steps(tmp_path, [1, 2])
    flip(last / "part-rank-2.safetensors")
    simulate(lambda comm: comm.checkpoint(tmp_path, keep=2).wait(), 3, restore=tmp_path)
    assert before.exists()
    newest = save_steps(tmp_path, [3], keep=2)
    assert [name[:6] for name in visible(tmp_path)] == ["000003", newest[0].name[:6]]


def test_all_ranks_are_told_why_nothing_can_be_restored(tmp_path):
    assert "there is no checkpoint" in refusal(tmp_path / "absent")
    assert "there is no checkpoint" in refusal(tmp_path)
    before, last = save_steps(tmp_path, [1, 2])
    (last / "manifest.json").write_text('{"format": "actorcomm-checkpoint", "version": 2}')
    assert "has format version 2" in refusal(tmp_path)
    assert restore(before)[2].state == {"step": 1}
    (last / "manifest.json").unlink()
    flip(before / "part-rank-1.safetensors")
    expected = r"every checkpoint there is damaged: .*json is missing\); on rank 1 .*rank-1.safe"
    assert re.search(expected, refusal(tmp_path))


def test_bad_calls_touch_no_file(tmp_path):
    def job(comm):
        for wrong in ({"keep": 0}, {"state": [object()]}, {"path": None}):
            with pytest.raises(ac.Mismatch if comm.rank else ac.InvalidArgument):
                comm.checkpoint(**{"path": tmp_path} | ({} if comm.rank else wrong)).wait()
        with pytest.raises(ac.Mismatch, match=r"rank 1 called checkpoint\('.*/1', keep=3\)"):
            comm.checkpoint(tmp_path / str(comm.rank)).wait()
        with pytest.raises(ac.Mismatch, match="rank 1 called barrier"):
            (comm.barrier() if comm.rank else comm.checkpoint(tmp_path)).wait()
        with pytest.raises(ac.InvalidArgument, match="of the whole job"):
            comm.group([0, 1]).checkpoint(tmp_path)
        with pytest.raises(ac.CheckpointError, match=r"on rank 0 \(Not a directory"):
            comm.checkpoint(f"{__file__}/folder").wait()

    simulate(job, 2)
    assert not os.listdir(tmp_path)


# Deaths


def survives(comm, folder, strike):
    """Returns how a save went in which a rank died, and what the folder then had."""
    comm.all_reduce(gradient(comm.rank, 0), **TOP_2).wait()
    comm.checkpoint(folder, {"n": 1}).wait()
    strike(comm)
    try:
        outcome = comm.checkpoint(folder, {"n": 2}, keep=1).wait().name
    except ac.MembershipChanged:
        outcome = None
    found = storage.find(folder)
    assert all(is_whole(folder / name) for name in found)
    saved = [Checkpoint(folder / name).read("state")["n"] for name in found]
    for _ in range(12):  # A rank that has lived so far dies here.
        comm.sync().wait()
    return outcome, saved, comm.checkpoint(folder, {"n": 3}, keep=1).wait().name


def check_all_or_nothing(folder, strike, **options):
    """True if the save went through."""
    values = simulate(lambda comm: survives(comm, folder, strike), 3, **options).values
    (outcome, saved, last), same = values.values()
    assert same == (outcome, saved, last)
    assert saved == ([2] if outcome else [1])
    assert storage.find(folder) == [last]
    assert is_whole(folder / last)
    return outcome is not None


@pytest.mark.parametrize("on_failure", ["raise", "shrink"])
def test_a_death_in_any_exchange_of_a_save_leaves_all_or_nothing(tmp_path, on_failure):
    outcomes = set()
    for seed in range(20 if on_failure == "raise" else 4):

        def strike(comm, victim=seed % 2):
            if comm.rank == victim:
                inject(Kill(victim, during=7))

        options = {"seed": seed, "on_failure": on_failure}
        outcomes.add(check_all_or_nothing(tmp_path / str(seed), strike, **options))
    assert outcomes == ({True, False} if on_failure == "raise" else {True})


@pytest.mark.parametrize(
    ("owner", "name", "goes_through"),
    [
        (Draft, "begin", False),
        (Draft, "write", False),
        (Path, "write_bytes", True),
        (Path, "replace", True),
        (Path, "rename", True),
        (storage, "prune", True),
    ],
)
def test_the_publisher_dies_after_each_step_on_the_disk(
    tmp_path, monkeypatch, owner, name, goes_through
):
    real, doomed = getattr(owner, name), []

    def then_die(*arguments):
        result = real(*arguments)
        if this_thread.platform in doomed:
            inject(Kill(0))
        return result

    def strike(comm):
        if comm.rank == 0:
            doomed.append(this_thread.platform)

    monkeypatch.setattr(owner, name, then_die)
    assert check_all_or_nothing(tmp_path, strike) == goes_through
    doomed.clear()
    gc.collect()  # A simulated process keeps its locks until then.
    assert [save_steps(tmp_path, [0], keep=1)[0].name] == visible(tmp_path)


def test_a_death_during_a_restore_raises_nothing_and_doubles_nothing(tmp_path):
    save_steps(tmp_path, [1])
    debts = [gradient(rank, 1) for rank in range(3)]
    for debt in debts:
        debt[np.argsort(np.abs(debt))[-2:]] = 0

    def job(comm):
        comm.sync().wait()
        return comm.restored.state, owed(comm).tolist()

    for seed in range(6):
        faults = [Kill(seed % 3, during=2)]
        values = simulate(job, 3, restore=tmp_path, faults=faults, seed=seed).values
        (state, paid), same = values.values()
        assert same == (state, paid) == ({"step": 1}, paid)
        # A rank that has taken its share over takes it along, as in any other death.
        assert paid in (sum(debts).tolist(), (sum(debts) - debts[seed % 3]).tolist())


def test_a_manifest_that_cannot_be_written_fails_the_save_on_all(tmp_path, monkeypatch):
    [before] = save_steps(tmp_path, [1])

    def job(comm):
        with pytest.raises(ac.CheckpointError, match=r"on rank 0 \(Input/output error\)"):
            comm.checkpoint(tmp_path, keep=1).wait()
        return visible(tmp_path)

    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert [*simulate(job, 3).values.values()] == [[before.name]] * 3


# Real processes and disks


def stalls_in_a_save(comm):
    comm.checkpoint("saves", {"step": 5}).wait()
    write = Draft.write

    def write_and_stall(*arguments):
        write(*arguments)
        print("written", flush=True)
        time.sleep(PATIENCE_S)

    if comm.rank == 1:
        Draft.write = write_and_stall
    comm.checkpoint("saves", {"step": 10}).wait()


def test_a_job_that_is_killed_in_a_save_resumes_and_saves_again(jobs):
    killed = jobs.start(stalls_in_a_save, 2)
    killed.node.await_output("written")
    killed.node.kill()
    first, draft = visible(folder := killed.folder / "saves")
    assert draft.endswith(".draft")
    with open(folder / ".actorcomm-lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # It is free once the ranks have died with their node.
    with ac.connect(restore=folder) as comm:
        assert comm.restored.state == {"step": 5}
        second = comm.checkpoint(folder, {"step": 10}).wait()
    assert visible(folder) == [first, second.name]


@pytest.fixture
def own_disk():
    """Makes a node's "disk" a small file system that only it can see."""
    reason = namespaces.why_unavailable()
    if reason is None and subprocess.run(["unshare", "--mount", "true"]).returncode:
        reason = "mount namespaces are refused"
    if reason is not None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    script = 'mkdir -p disk && mount -t tmpfs -o size=256k tmpfs disk && exec "$@"'

    class Host:
        address, prefix = "127.0.0.1", ("unshare", "--mount", "sh", "-c", script, "sh")

    return Host


def fails_to_save(comm, folder):
    with pytest.raises(ac.CheckpointError) as caught:
        comm.checkpoint(folder, keep=1).wait()
    found = visible(Path(folder)) if os.path.exists(folder) else []
    return str(caught.value), found, comm.all_reduce(1).wait()


def fills_the_disk(comm):
    before = comm.checkpoint("disk", {"n": 1}).wait()
    with comm.group([comm.rank]) as alone:
        alone.all_reduce(np.ones(1 << 17 if comm.rank == 1 else 1), **TOP_2).wait()
        text, found, size = fails_to_save(comm, "disk")
    assert (found, size, is_whole(before)) == ([before.name], 2, True)
    comm.barrier().wait()
    assert is_whole(comm.checkpoint("disk").wait())
    return text


def test_a_full_disk_raises_on_all_ranks_and_harms_nothing(jobs, own_disk):
    job = jobs.prepare(fills_the_disk)
    job.add_node(2, host=own_disk)
    [text] = set(job.results().values())
    assert re.search(r"rank 1 \(No space left on device: .*part-rank-1.*unharmed", text)


def test_hosts_that_share_no_disk_are_refused(jobs, own_disk):
    results = jobs.run(fails_to_save, [1, 1], "disk/saves", hosts=[None, own_disk])
    assert results[0] == results[1] == (results[0][0], [], 2)
    assert re.search(r"on rank 1 \(.* every host mounts", results[0][0])


def saves_from_the_gpu():
    import cupy

    with ac.connect() as comm:
        own = cupy.asarray(gradient(comm.rank, 0))
        debt = comm.all_reduce(own).wait() - comm.all_reduce(own, **TOP_2).wait()
        comm.checkpoint("saves", [own[::2], np.ones(2)]).wait()
        copied = comm.stats().to_host.bytes
    with ac.connect(restore="saves") as comm:
        on_gpu, on_host = comm.restored.state
        assert (type(on_gpu), type(on_host)) == (cupy.ndarray, np.ndarray)
        assert on_gpu.get().tolist() == gradient(0, 0)[::2].tolist()
        assert comm.stats().to_host.bytes > copied
        paid = comm.all_reduce(cupy.zeros(12), codec="topk:fraction=1", key="w").wait()
        return paid.get().tolist() == debt.get().tolist() != [0] * 12


def test_residuals_and_state_on_gpus(jobs, gpus):
    assert jobs.run(saves_from_the_gpu, 2, environment=gpus(2)) == {0: True, 1: True}


def test_tensors_come_back_as_tensors(tmp_path):
    import torch

    state = {"w": torch.arange(6.0, requires_grad=True).reshape(2, 3).T.to(torch.bfloat16)}
    with ac.connect() as comm:
        comm.checkpoint(tmp_path, state).wait()
    with ac.connect(restore=tmp_path) as comm:
        assert comm.restored.state["w"].dtype == torch.bfloat16
        assert torch.equal(comm.restored.state["w"], state["w"])
