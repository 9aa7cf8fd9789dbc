"""The `[rank]` part as JSON, for ranks that start after the file has changed.

A value that TOML has and JSON lacks (a date, a time, inf or nan) travels as {"$": its TOML}.
"""

import datetime
import json
import math
import tomllib
from typing import Any

import msgspec

from actorcomm.config.schema import RankSpec
from actorcomm.config.wording import spell

MAX_HANDOVER_BYTES = 100_000  # An environment variable holds 128 KiB.

_MARK = "$"
_DATES = (datetime.datetime, datetime.date, datetime.time)


def rank_to_json(rank: RankSpec) -> str:
    """In ASCII, so that it can be an environment variable in any locale."""
    plain = _mark(msgspec.to_builtins(rank, builtin_types=_DATES))
    return json.dumps(plain, separators=(",", ":"), allow_nan=False)


def rank_from_json(text: str) -> RankSpec:
    return msgspec.convert(json.loads(text, object_hook=_unmark), RankSpec)


def _mark(value: object) -> object:
    if isinstance(value, dict):
        return {_MARK * key.startswith(_MARK) + key: _mark(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mark(each) for each in value]
    if isinstance(value, _DATES) or (isinstance(value, float) and not math.isfinite(value)):
        return {_MARK: spell(value)}
    return value


def _unmark(table: dict[str, Any]) -> object:
    if _MARK in table:
        return tomllib.loads(f"value = {table[_MARK]}")["value"]
    return {key.removeprefix(_MARK): each for key, each in table.items()}
