"""The lane, links and kernels: the C extension's, or where that was not built, fallback/'s.

_native.pyi documents them.
"""

from typing import TYPE_CHECKING

try:
    from actorcomm.arrays._native import *  # noqa: F403

    IS_NATIVE = True
except ModuleNotFoundError:  # One that is there but broken must not go unnoticed.
    if not TYPE_CHECKING:
        from actorcomm.arrays.fallback import *  # noqa: F403
    IS_NATIVE = False

NOT_BUILT = "actorcomm was installed without its C extension"
HOW_TO_BUILD = (
    "install a C compiler and Python's headers, and then actorcomm again with pip's --no-cache-dir"
)
