"""What a checkpoint's files hold, and that no damage to them goes unseen."""

import hashlib
import json
import os
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import actorcomm as ac
from actorcomm import storage
from actorcomm.arrays.dtypes import NAMES
from actorcomm.storage import Checkpoint, Damaged, manifest
from tests.storage.samples import PLAIN, SHAPES, exactly, random_array, random_value, save


def test_random_values_come_back_exactly(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {name: [random_array(rng, name, shape) for shape in SHAPES] for name in NAMES}
    values = [PLAIN, arrays, *(random_value(rng) for _ in range(300))]
    parts = {f"p{n}": values[n::8] for n in range(8)} | {"lone": np.arange(3), "none": None}
    checkpoint = Checkpoint(save(tmp_path, **parts))
    for name, value in parts.items():
        assert exactly(checkpoint.read(name)) == exactly(value)
    assert checkpoint.read("lone").flags.writeable


def test_other_byte_orders_and_the_deepest_value(tmp_path):
    deep = 1
    for _ in range(100):
        deep = {0: deep}
    swapped = [np.arange(3, dtype=">f4"), np.arange(3, dtype=">c16")]
    checkpoint = Checkpoint(save(tmp_path, deep=deep, swapped=swapped))
    assert checkpoint.read("deep") == deep
    assert [each.tolist() for each in checkpoint.read("swapped")] == [[0, 1, 2]] * 2
    with pytest.raises(ac.InvalidArgument, match="nested more than 100 deep"):
        storage.flatten([deep], "state")


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"a": [{1}]}, r"state\['a'\]\[0\] is a set"),
        ([np.array([None])], r"state\[0\] has the dtype object"),
        ([np.datetime64(1, "s")], "has the dtype datetime64"),
        (np.ma.masked_array([1]), "is a MaskedArray"),
        ({frozenset(): 1}, "the key of state"),
    ],
)
def test_what_would_need_a_pickle_is_refused(value, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        storage.flatten(value, "state")


def test_other_tools_can_read_and_check_it(tmp_path):
    weights = np.arange(6, dtype="f4").reshape(2, 3)
    path = save(tmp_path, 7, model={"layers": [{"w": weights}], "loss": float("nan")})
    text, file = (path / "manifest.json").read_text(), path / "part-model.safetensors"
    fields = json.loads(text)
    assert fields == {
        "format": "actorcomm-checkpoint",
        "version": 1,
        "sha256": hashlib.sha256(text.replace(fields["sha256"], "0" * 64).encode()).hexdigest(),
        "view": 1,
        "step": 7,
        "parts": {
            "model": {
                "bytes": file.stat().st_size,
                "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
            }
        },
    }
    tensors = load_file(file)
    assert exactly(tensors["layers.0.w"]) == exactly(weights)
    outline = json.loads(tensors["__outline__"].tobytes())
    assert outline["dict"][1] == ["loss", {"float": "nan"}]
    assert file.stat().st_mode == (path / "manifest.json").stat().st_mode


def test_every_flipped_bit_of_a_manifest_is_damage(tmp_path):
    text = (save(tmp_path, a=1) / "manifest.json").read_bytes()
    for at in range(len(text)):
        flipped = (text[:at] + bytes([text[at] ^ 1 << bit]) + text[at + 1 :] for bit in range(8))
        for damaged in (text[:at], *flipped):
            with pytest.raises(Damaged, match="there"):
                manifest.decode(damaged, "there")


def test_any_damage_to_any_file_is_found_and_names_it(tmp_path):
    rng = np.random.default_rng(1)
    path = save(tmp_path, a={"x": np.arange(50.0), "n": 3}, b=[b"text"])

    def read_all():
        return [Checkpoint(path).read(part) for part in "ab"]

    for file in sorted(path.iterdir()):
        whole = file.read_bytes()
        versions = [b"", whole + b"\n", bytes(len(whole))]
        for at in rng.integers(len(whole), size=40):
            flipped = bytes([whole[at] ^ 1 << rng.integers(8)])
            versions += whole[:at], whole[:at] + flipped + whole[at + 1 :]
        for version in versions:
            file.write_bytes(version)
            with pytest.raises(Damaged, match=re.escape(str(file))):
                read_all()
        file.unlink()
        with pytest.raises(Damaged, match=f"{file.name} is missing"):
            read_all()
        os.mkfifo(file)
        with pytest.raises(Damaged, match=f"{file.name} is not a file"):
            read_all()
        file.unlink()
        file.write_bytes(whole)
    assert read_all()[1] == [b"text"]


@pytest.mark.parametrize("name", ["../a", "/a", "a/../../b", "", ".", "a\n", "A"])
def test_a_parts_name_cannot_lead_out_of_the_folder(name):
    text = manifest.encode(storage.Manifest(1, 0, {name: storage.Seal(0, "")}))
    with pytest.raises(Damaged, match="not a valid manifest"):
        manifest.decode(text, "it")
    with pytest.raises(ValueError, match="cannot be the name"):
        manifest.file_of(name)


def test_a_newer_version_is_refused_and_is_no_damage():
    with pytest.raises(ac.CheckpointError, match=r"version 2, .* Upgrade actorcomm") as caught:
        manifest.decode(b'{"format": "actorcomm-checkpoint", "version": 2}', "it")
    assert not isinstance(caught.value, Damaged)


def test_long_doubles_of_another_processor_are_refused(tmp_path):
    outline, arrays = storage.flatten(np.ones(2, np.longdouble), "x")
    foreign = storage.Flat(re.sub(rb'"mantissa":\d+', b'"mantissa":105', outline), arrays)
    draft = storage.Draft.begin(tmp_path, 1, 0)
    draft.publish(storage.Manifest(1, 0, {"x": draft.write("x", foreign)}))
    with pytest.raises(ac.CheckpointError, match="another kind of processor"):
        Checkpoint(draft.published).read("x")
