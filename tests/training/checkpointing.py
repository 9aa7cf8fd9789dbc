"""What the tests of a trainer's checkpoints share."""

import re
from pathlib import Path

import numpy as np

import actorcomm as ac
from actorcomm import storage
from actorcomm.storage import Checkpoint, Draft
from tests.training import problem

TOP_3 = "topk:k=3"


def make_trainer(comm, folder, **options):
    params, adam = problem.make_params(), ac.optim.AdamW(**problem.RULES["AdamW"])
    options = {"global_batch": 12, "checkpoint_dir": folder} | options
    return ac.ArrayTrainer(comm, params, adam, **options), params


def train(comm, folder, until, after_step=lambda done: None, **options):
    """Returns the numbers of the steps that it took, and the weights."""
    (trainer, params), taken = make_trainer(comm, folder, **options), []
    for step in trainer.steps(problem.N_SAMPLES, max_steps=until):
        for indices in step:
            step.add(*problem.gradients_and_loss(params, indices))
        taken.append(step.index)
        if after_step(step.index + 1) == "break":
            break
    return taken, flat(params)


def flat(params):
    return np.concatenate([weights.ravel() for weights in params.values()]).tolist()


def unbroken(until, **options):
    """The weights of a job of one that saves nothing."""
    with ac.connect() as comm:
        return train(comm, None, until, **options)[1]


def saved_steps(folder):
    """Oldest first. Whatever looks like a checkpoint must be whole."""
    checkpoints = [Checkpoint(Path(folder, name)) for name in storage.find(Path(folder))]
    assert all(each.read(part) for each in checkpoints for part in each.manifest.parts)
    return [each.manifest.step for each in reversed(checkpoints)]


def has_step(folder, step):
    """For a folder in which saves may be going on."""
    return any(f"-step{step}-" in name for name in storage.find(Path(folder)))


def drafts(folder):
    return [path.name for path in Path(folder).glob("*.draft")]


def before_writing(action, patch=setattr):
    """Have `action(step, file)` run on the writer's thread before each part is written."""
    write = Draft.write

    def hooked(draft, part, *arguments):
        action(int(re.search(r"step(\d+)", draft.name)[1]), draft.published / part)
        return write(draft, part, *arguments)

    patch(Draft, "write", hooked)
