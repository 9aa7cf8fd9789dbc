"""Gloo, through torch.distributed."""

import os
from contextlib import AbstractContextManager

from actorcomm.cli.bench.libraries.base import Library, Setting
from actorcomm.cli.bench.libraries.torch_calls import start_backend


def start(setting: Setting) -> AbstractContextManager[Library]:
    os.environ["GLOO_SOCKET_IFNAME"] = setting.interface
    return start_backend("gloo", "Gloo", setting)
