"""How a device is named. A node needs that, and no arrays."""

import re

from actorcomm.errors import InvalidArgument

CPU = "cpu"


def parse_device(what: str, value: object) -> str:
    """As "cpu" or "cuda:N". A number or a torch device works too."""
    text = str(value).strip().lower()
    if text == CPU:
        return CPU
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", text):
        return f"cuda:{int(match[1])}"
    raise InvalidArgument(f'{what} must be "cpu", "cuda:N" or a GPU\'s number; got {value!r}')
