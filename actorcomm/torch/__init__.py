"""Training PyTorch models, and a backend for torch.distributed. It needs the extra `torch`."""

import importlib.util

from actorcomm.errors import Unavailable, install_command

if importlib.util.find_spec("torch") is None:
    raise Unavailable(f"actorcomm.torch needs PyTorch. Run {install_command('torch')}.")

from actorcomm.torch import distributed
from actorcomm.torch.sites import FederatedAveraging, LocalSGD, Round
from actorcomm.torch.trainer import Step, Trainer

__all__ = ["FederatedAveraging", "LocalSGD", "Round", "Step", "Trainer", "distributed"]
