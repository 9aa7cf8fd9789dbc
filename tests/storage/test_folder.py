"""The order of checkpoints, publishing, and what may be removed."""

import errno
import fcntl
import os
import shutil
import threading
from pathlib import Path

import pytest

import actorcomm as ac
from actorcomm import storage
from actorcomm.storage import Draft, Manifest, flatten
from tests.storage.samples import save, visible


def test_the_newest_is_the_last_saved_whatever_its_step(tmp_path):
    paths = [save(tmp_path, step, a=step) for step in (100, 9, 9)]
    paths[-1] = paths[-1].rename(tmp_path / paths[-1].name.replace("000003", "999999", 1))
    paths.append(save(tmp_path, 0, a=0))
    assert storage.find(tmp_path) == [path.name for path in reversed(paths)]
    assert storage.find(paths[0]) == ["."]


def test_all_is_on_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def note(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        synced.append((path.name, ac.has_checkpoint(tmp_path / "a/b")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    path = save(tmp_path / "a/b", x=1)
    assert [(name.partition(".json")[0], is_found) for name, is_found in synced] == [
        ("a", False),
        (tmp_path.name, False),
        ("part-x.safetensors", False),
        ("manifest", False),
        (f"{path.name}.draft", False),
        ("b", True),
    ]


def test_a_draft_that_lacks_a_part_is_not_published(tmp_path):
    draft = Draft.begin(tmp_path, 1, 0)
    seal = draft.write("a", flatten(1, "a"))
    with pytest.raises(FileExistsError):
        draft.write("a", flatten(2, "a"))
    with pytest.raises(ac.CheckpointError, match=r"part-b\.safetensors is missing"):
        draft.publish(Manifest(1, 0, {"a": seal, "b": seal}))
    assert not ac.has_checkpoint(tmp_path)


def test_a_save_waits_for_a_dying_writers_lock_and_removes_its_draft(tmp_path, monkeypatch):
    monkeypatch.setattr("actorcomm.storage.draft.DYING_S", 60)
    threading.Timer(0.1, Draft.begin(tmp_path, 1, 0).close).start()
    saved = save(tmp_path, a=1)
    assert visible(tmp_path) == [saved.name]


def test_a_draft_stays_for_as_long_as_any_writer_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr("actorcomm.storage.draft.DYING_S", 0.05)
    first = Draft.begin(tmp_path, 1, 0)
    second = Draft.join(tmp_path, first.name)
    first.close()
    save(tmp_path, a=1)
    assert f"{first.name}.draft" in visible(tmp_path)
    second.close()
    save(tmp_path, a=1)
    assert visible(tmp_path) == storage.find(tmp_path)[::-1]


def test_without_locks_leftovers_stay_and_are_named(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (left := Draft.begin(tmp_path, 1, 0)).close()
    assert visible(tmp_path) == [f"{left.name}.draft"]
    assert save(tmp_path, a=1).exists()
    assert len(visible(tmp_path)) == 2
    assert f"remove {left.name}.draft yourself" in caplog.text


def test_pruning_removes_only_our_own_and_counts_only_the_whole(tmp_path):
    folder = tmp_path / "saves"
    oldest, old_and_cut, annotated, newer, linked, renamed, kept, cut, doubted, last = (
        save(folder, step, a=step) for step in range(10)
    )
    for each in (old_and_cut, cut):
        (each / "part-a.safetensors").write_bytes(b"")
    (annotated / "notes.txt").write_text("the best so far")
    (newer / "manifest.json").write_text('{"format": "actorcomm-checkpoint", "version": 2}')
    linked.symlink_to(shutil.move(linked, tmp_path))
    renamed.rename(folder / "best")
    (folder / "mine.draft").mkdir()
    (folder / "manifest.json").write_text("{}")
    (folder / f"{oldest.name}.draft").write_text("only a file")
    before = set(visible(folder))
    Draft.begin(folder, 1, 0).discard()
    storage.prune(folder, 2, [doubted.name])
    assert set(visible(folder)) == before - {oldest.name, old_and_cut.name}
    assert [storage.Checkpoint(path).read("a") for path in (linked, kept, last)] == [4, 6, 9]


@pytest.mark.parametrize("path", ["", 3, None, "a\0b", "s3://bucket/run"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(ac.InvalidArgument, match="path must be"):
        ac.has_checkpoint(path)
