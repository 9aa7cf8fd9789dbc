from cupy import _machine

CUDA, SYSTEM, INTERNAL, INVALID_ARGUMENT, INVALID_USAGE, REMOTE = range(1, 7)
_TEXTS = {
    CUDA: "NCCL_ERROR_UNHANDLED_CUDA_ERROR: unhandled cuda error",
    SYSTEM: "NCCL_ERROR_SYSTEM_ERROR: unhandled system error",
    INTERNAL: "NCCL_ERROR_INTERNAL_ERROR: internal error - please report this issue to the NCCL "
    "developers",
    INVALID_ARGUMENT: "NCCL_ERROR_INVALID_ARGUMENT: invalid argument",
    INVALID_USAGE: "NCCL_ERROR_INVALID_USAGE: invalid usage",
    REMOTE: "NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error",
}


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(_TEXTS[status])
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def misuse(text, status=INVALID_USAGE):
    return _machine.misuse(text, status, NcclError)
