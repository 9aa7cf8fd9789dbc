"""A trainer's checkpoints, which are written in the background, and the export of its model."""

from actorcomm.training.checkpoints.contents import Incomplete, OwnShards, Saved
from actorcomm.training.checkpoints.export import export_model
from actorcomm.training.checkpoints.keeper import Keeper

__all__ = ["Incomplete", "Keeper", "OwnShards", "Saved", "export_model"]
