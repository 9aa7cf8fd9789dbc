"""`cupy.cuda.driver`, which in CuPy is an attribute that cannot be imported by that path."""

from cupy import _machine


def ctxGetCurrent():
    return int(_machine.has_device())


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA driver error {status}")
        self.status = status
