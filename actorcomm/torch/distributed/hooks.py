"""Our codecs as a communication hook of DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist

from actorcomm.comm.operation import Operation
from actorcomm.compression.codec import Codec
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.telemetry.counts import CodecStats
from actorcomm.torch.distributed.group import NAME, Group
from actorcomm.torch.distributed.tensors import numbers_of


class CodecState:
    """What `codec_hook` keeps for one model. All ranks make theirs in the same order.

    `process_group` is the model's, or None for the default one.
    """

    def __init__(self, codec: Codec | str, process_group: Any = None) -> None:
        self.codec = as_codec(codec)
        group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(group, Group):
            raise InvalidArgument(
                f'a codec needs a process group on "{NAME}"; call init_process_group("{NAME}") '
                f'first, or pass new_group(backend="{NAME}")'
            )
        self._group = group
        self._key = f"DDP {next(group.comm._model_numbers)}"
        self._numbers: dict[Any, int] = {}  # of the parameters, in the order of their first use

    def stats(self) -> CodecStats | None:
        """Of all this rank's calls with such a codec. It is None before the first."""
        return self._group.comm.stats().codecs.get(str(self.codec))

    def _average(self, comm: Communicator, bucket: Any) -> Operation[Any]:
        """Residuals go by parameter, so they stay right when DDP makes new buckets."""
        numbers = self._numbers
        gradients = {
            numbers.setdefault(parameter, len(numbers)): numbers_of(gradient)
            for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True)
        }
        return comm.all_reduce(gradients, "mean", out=gradients, codec=self.codec, key=self._key)


# DDP checks the name of `bucket`, and compares the annotations with torch's own objects.
def codec_hook(state: CodecState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients through a codec: `model.register_comm_hook(state, codec_hook)`."""
    group, buffer = state._group, bucket.buffer()
    if buffer.is_sparse:  # It is small already.
        work = group.allreduce([buffer.div_(group.size())])
    else:
        work = group.start(state._average, [(bucket,)], [buffer])
    return work.get_future().then(lambda done: done.value()[0])
