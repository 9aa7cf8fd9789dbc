"""The engine's errors, as a script for torch.distributed expects them."""

import torch.distributed as dist

from actorcomm.errors import ActorcommError, InvalidArgument, MembershipChanged


class BackendError(ActorcommError, dist.DistBackendError):  # type: ignore[misc]
    """A call of torch.distributed failed. It is a `RuntimeError`, and its cause is the engine's."""


class Refused(InvalidArgument):
    """An argument was refused before the engine saw the call."""


def translate(error: BaseException) -> BackendError:
    text = str(error)
    if isinstance(error, MembershipChanged):  # Its own remedy is sync(), which torch has not.
        operation, causes = error.args
        why = "; ".join(f"rank {rank} {cause}" for rank, cause in causes.items())
        text = f"{operation} failed: {why}. No process group can go on, so start the job again."
    translated = BackendError(text)
    translated.__cause__ = error
    return translated
