"""Codecs as strings, such as "topk:fraction=0.01"."""

import dataclasses
import functools

from actorcomm import compression
from actorcomm.compression.codec import Builtin, Codec
from actorcomm.errors import InvalidArgument

_WORDS = {"true": True, "false": False}
FORMS = (
    *("fp16", "bf16", "topk:fraction=0.01", "topk:k=1000", "randomk:fraction=0.01"),
    *("threshold:value=0.01", "quantize:bits=8", "quantize:bits=4,block=layer,stochastic=true"),
    *("onebit", "powersgd:rank=2", "adaptive:ratio=10", "adaptive:error=0.1"),
)


def as_codec(codec: object) -> Codec:
    if isinstance(codec, Codec):
        return codec
    try:
        return _parse(codec)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"{codec!r} is not a codec: {error}. Write one of {', '.join(map(repr, FORMS))}. "
            "Each also takes feedback=false and warmup=N."
        ) from None


def _parse(codec: object) -> Codec:
    if not isinstance(codec, str):
        raise InvalidArgument("it is neither a string nor an instance of a codec")
    name, _, settings = codec.lower().partition(":")
    if (kind := _kinds().get(name.strip())) is None:
        raise InvalidArgument("there is none of that name")
    known, options = [field.name for field in dataclasses.fields(kind)], {}
    for setting in filter(str.strip, settings.split(",")):
        option, has_value, value = map(str.strip, setting.partition("="))
        if option not in known or not has_value:
            raise InvalidArgument(f"{kind._name} takes NAME=VALUE for {', '.join(known[::-1])}")
        if option in options:
            raise InvalidArgument(f"it sets {option} twice")
        options[option] = _value(value)
    return kind(**options)  # type: ignore[arg-type]


@functools.cache
def _kinds() -> dict[str, type[Builtin]]:
    offered = (getattr(compression, name) for name in compression.__all__)
    return {kind._name: kind for kind in offered if issubclass(kind, Builtin)}


def _value(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return _WORDS.get(text, text)
