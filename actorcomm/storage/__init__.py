"""Checkpoints on disk: named parts in safetensors files, and a manifest. It knows no ranks."""

from actorcomm.storage.draft import Draft
from actorcomm.storage.folder import (
    age_of,
    as_folder,
    find,
    has_checkpoint,
    highest_number,
    name_of,
    new_token,
    prune,
)
from actorcomm.storage.manifest import Damaged, Manifest, Seal
from actorcomm.storage.marker import Marker
from actorcomm.storage.outline import Flat, Leaf, flatten
from actorcomm.storage.reading import Checkpoint

__all__ = [
    "Checkpoint",
    "Damaged",
    "Draft",
    "Flat",
    "Leaf",
    "Manifest",
    "Marker",
    "Seal",
    "age_of",
    "as_folder",
    "find",
    "flatten",
    "has_checkpoint",
    "highest_number",
    "name_of",
    "new_token",
    "prune",
]
