"""Pipeline, tensor and expert parallelism."""

from actorcomm.torch.parallel.attention import SplitAttention, split_heads
from actorcomm.torch.parallel.collectives import (
    all_gather,
    all_reduce_backward,
    all_reduce_forward,
    all_to_all,
    join,
    reduce_scatter,
    split,
)
from actorcomm.torch.parallel.conversion import split_layers
from actorcomm.torch.parallel.experts import MixtureOfExperts
from actorcomm.torch.parallel.layers import ColumnLinear, RowLinear, SplitEmbedding
from actorcomm.torch.parallel.mesh import Axis, Mesh
from actorcomm.torch.parallel.pipeline import Pipeline
from actorcomm.torch.parallel.stages import balance_stages

__all__ = [
    "Axis",
    "ColumnLinear",
    "Mesh",
    "MixtureOfExperts",
    "Pipeline",
    "RowLinear",
    "SplitAttention",
    "SplitEmbedding",
    "all_gather",
    "all_reduce_backward",
    "all_reduce_forward",
    "all_to_all",
    "balance_stages",
    "join",
    "reduce_scatter",
    "split",
    "split_heads",
    "split_layers",
]
