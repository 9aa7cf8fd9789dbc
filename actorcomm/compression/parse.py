"""Codecs as strings, such as "topk:fraction=0.01"."""

from actorcomm.compression.codec import Codec
from actorcomm.compression.topk import TopK
from actorcomm.errors import InvalidArgument

_CODECS: dict[str, type[Codec]] = {"topk": TopK}
_FORMS = "'topk:fraction=0.01' or 'topk:k=1000'"


def as_codec(codec: object) -> Codec:
    if isinstance(codec, Codec):
        return codec
    if not isinstance(codec, str):
        raise InvalidArgument(f"codec must be a codec object, {_FORMS}; got {codec!r}")
    name, _, settings = codec.partition(":")
    try:
        pairs = (setting.split("=") for setting in settings.split(",") if setting.strip())
        options = {option.strip(): _number(value) for option, value in pairs}
        return _CODECS[name.strip().lower()](**options)
    except (KeyError, TypeError, ValueError) as error:
        cause = f": {error}" if isinstance(error, InvalidArgument) else ""
        raise InvalidArgument(f"{codec!r} is not a codec{cause}. Write {_FORMS}.") from None


def _number(text: str) -> int | float:
    return int(text) if text.strip().isdigit() else float(text)
