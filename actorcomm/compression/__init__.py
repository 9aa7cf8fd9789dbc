"""Codecs, which make an all-reduce send less, and the actor that runs them."""

from actorcomm.compression.topk import TopK

__all__ = ["TopK"]
