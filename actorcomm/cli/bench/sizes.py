"""Sizes in bytes, as people write them."""

import re

from actorcomm.errors import InvalidArgument

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


def parse_size(text: str) -> int:
    """The size of a float32 array. K, M and G are powers of 1024, however they are spelled."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*", text, re.IGNORECASE)
    nbytes = (
        0.0 if found is None else float(found[1]) * 1024 ** " kmg".index((found[2] or " ").lower())
    )
    if nbytes <= 0 or nbytes % 4:
        raise InvalidArgument(
            f"a size must be a multiple of 4 bytes, written like 8, 64KiB or 25MiB; got {text!r}"
        )
    return int(nbytes)


def format_size(nbytes: int) -> str:
    unit = next((unit for unit, size in _UNITS.items() if nbytes and nbytes % size == 0), "B")
    return f"{nbytes // _UNITS[unit]} {unit}"
