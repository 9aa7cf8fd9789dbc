"""actorcomm, through torch.distributed."""

from contextlib import AbstractContextManager

from actorcomm.cli.bench.libraries.base import Library, Setting
from actorcomm.cli.bench.libraries.torch_calls import start_backend
from actorcomm.torch.distributed.group import NAME


def start(setting: Setting) -> AbstractContextManager[Library]:
    return start_backend(NAME, "actorcomm backend", setting, {"transport": setting.transport})
