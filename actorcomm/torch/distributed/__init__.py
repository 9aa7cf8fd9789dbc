"""The torch.distributed backend "actorcomm", and our codecs as hooks for DDP."""

import torch.distributed as dist

from actorcomm.torch.distributed.errors import BackendError
from actorcomm.torch.distributed.group import NAME, create_group
from actorcomm.torch.distributed.hooks import CodecState, codec_hook

__all__ = ["BackendError", "CodecState", "codec_hook"]

dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])
