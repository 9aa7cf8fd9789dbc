"""A plain safetensors file, for other programs to load."""

from collections.abc import Mapping
from pathlib import Path

from actorcomm.errors import InvalidArgument
from actorcomm.storage import files
from actorcomm.storage.outline import TYPED, Array

SUFFIX = ".safetensors"
# Hugging Face's loaders refuse a file that names no framework. The bytes are the same for all.
METADATA = {"format": "pt"}


def check_entry(name: object, dtype: str) -> None:
    if not isinstance(name, str) or name == "__metadata__" or not name.isprintable():
        raise InvalidArgument(f"{name!r} cannot name a tensor in a safetensors file; rename it")
    if dtype not in TYPED:
        raise InvalidArgument(
            f"{name!r} has the dtype {dtype}, which safetensors lacks; "
            "convert it to a bool, integer, float, bfloat16 or complex64 type"
        )


def write(file: Path, tensors: Mapping[str, Array], scratch: Path) -> None:
    """It replaces the file by one rename from `scratch`, a folder on the same file system."""
    files.write_tensors(draft := scratch / "draft", dict(tensors), METADATA)
    draft.replace(file)
    files.sync(file.parent)
