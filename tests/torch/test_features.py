"""A trainer's features together equal torch in one process, or are refused as the docs say."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import actorcomm as ac
from actorcomm.testing import simulate
from actorcomm.torch import Trainer
from actorcomm.torch.parallel import Mesh, Pipeline
from tests.torch.features import MESHES, check

VERSION_1 = Path(__file__).parent / "checkpoints-version-1"
ZERO = ("zero 1", "zero 2", "zero 3")
WITH_ALL = (
    *("clip_norm", "precision", "scheduler", "resume", "two calls", "evaluate", "export", "log"),
    *("async", "death", "drain"),
)
TOGETHER = [
    ("codec", "tune", "balance", "stream", "recompute", "time_layers"),
    ("reproducible", "balance", "tune", "arrays"),
    ("zero 1", "balance", "fp16 codec", "offload", "micro_batch", "arrays"),
    ("zero 3", "one replica", "offload", "recompute", "stream", "time_layers"),
    ("pipeline", "balance", "recompute", "our optimizer"),
    ("expert", "micro_batch", "stream", "recompute"),
]
REFUSED = [
    *itertools.product((*ZERO, *MESHES), ("codec", "reproducible", "tune")),
    *itertools.product(ZERO, MESHES),
    *itertools.product(MESHES, ["fp16 codec"]),
    *itertools.product(["codec", "fp16 codec"], ["reproducible"]),
    *itertools.product(ZERO[1:], ["balance"]),
    ("zero 3", "arrays"),
    ("pipeline", "expert"),
]


@pytest.mark.parametrize("features", TOGETHER, ids=", ".join)
def test_features_together_equal_torch(features, tmp_path):
    check((*features, *WITH_ALL), tmp_path)


def test_what_does_not_go_together_is_refused(tmp_path):
    for pair in REFUSED:
        with pytest.raises(ac.InvalidArgument, match=r"[Ll]eave|use "):
            check(pair, tmp_path)


@pytest.mark.parametrize(("saved", "opened"), [("zero-3", ()), ("mesh", ("pipeline", "tensor"))])
def test_a_sharded_checkpoint_of_version_1_opens(saved, opened, tmp_path):
    """Never write them again. `check` did at its break, on 3 ranks and on 4. ZeRO's opens whole."""
    shutil.copytree(VERSION_1 / saved, tmp_path / "run")
    check((*opened, "resume", "scheduler", "precision"), tmp_path, is_saved=True)


def test_a_pipelines_checkpoint_is_refused_by_another_split(tmp_path):
    def job(comm, sizes):
        mesh, layers = Mesh(comm, pipeline=2), [nn.Linear(2, 2) for _ in range(3)]
        model = Pipeline(layers, mesh, nn.functional.mse_loss, chunks=1, sizes=sizes)
        options = {"global_batch": 2, "mesh": mesh, "checkpoint_dir": tmp_path}
        for step in Trainer(comm, model, ac.optim.SGD(), **options).steps(torch.ones(2, 2)):
            for x in step:
                step.backward(model(x, x))

    simulate(lambda comm: job(comm, [1, 2]), 2)
    with pytest.raises(ac.CheckpointError, match="another split"):
        simulate(lambda comm: job(comm, [2, 1]), 2)
