"""The manifest: which parts a checkpoint has, their checksums, and a checksum of its own."""

import hashlib
import json
import re
from typing import Annotated

import msgspec

from actorcomm.errors import CheckpointError

FORMAT, VERSION = "actorcomm-checkpoint", 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20
PART_NAME = r"[a-z0-9][a-z0-9_-]{0,99}"  # No name leads out of the folder, or differs only in case.
_BLANK = "0" * 64


class Damaged(CheckpointError):
    """A checkpoint is not as it was written, so the one before may serve instead."""


class Seal(msgspec.Struct, frozen=True):
    """Of a part's whole file."""

    bytes: int
    sha256: str


class Manifest(msgspec.Struct, frozen=True):
    view: int
    step: int
    parts: dict[Annotated[str, msgspec.Meta(pattern=rf"\A{PART_NAME}\Z")], Seal]


def file_of(part: str) -> str:
    if not re.fullmatch(PART_NAME, part):
        raise ValueError(f"{part!r} cannot be the name of a part")
    return f"part-{part}.safetensors"


def encode(manifest: Manifest) -> bytes:
    head = {"format": FORMAT, "version": VERSION, "sha256": _BLANK}
    blank = json.dumps(head | msgspec.to_builtins(manifest), indent=1).encode() + b"\n"
    return blank.replace(_BLANK.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)


def decode(text: bytes, where: object) -> Manifest:
    """Raises `Damaged`, or for a newer version a plain `CheckpointError`."""
    try:
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise ValueError("it is of another format")
        version, checksum = fields["version"], str(fields.get("sha256")).encode()
        # One flipped bit can make a newer version of this one, but leaves this one's checksum.
        if type(version) is int and version > VERSION:
            as_ours = text.replace(b'"version": %d' % version, b'"version": %d' % VERSION, 1)
            if not _has_checksum(as_ours, checksum):
                raise CheckpointError(
                    f"{where} has format version {version}, and this release reads up to version "
                    f"{VERSION}. Upgrade actorcomm, or restore from an older checkpoint's own path."
                )
        if not _has_checksum(text, checksum):
            raise Damaged(f"{where} does not match its checksum")
        return msgspec.convert(fields, Manifest)
    except (KeyError, RecursionError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise Damaged(f"{where} is not a valid manifest ({error})") from None


def _has_checksum(text: bytes, checksum: bytes) -> bool:
    blank = text.replace(checksum, _BLANK.encode(), 1)
    return hashlib.sha256(blank).hexdigest().encode() == checksum
