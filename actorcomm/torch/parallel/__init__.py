"""Pipeline, tensor and expert parallelism."""

from actorcomm.torch.parallel.mesh import Axis, Mesh

__all__ = ["Axis", "Mesh"]
