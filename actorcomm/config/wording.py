"""How a mistake in a file is put, and how the user's text is shown.

A place is text such as `tree.toml: supervisor.children[1] ("counter").restart`.
"""

import datetime
import difflib
import re
from collections.abc import Iterable

from actorcomm.errors import InvalidArgument, printable

MAX_SHOWN_CHARACTERS = 200
MAX_LISTED_NAMES = 20


def spell(value: object) -> str:
    """A value much as TOML writes it, on one line."""
    match value:
        case bool():
            return str(value).lower()
        case str():
            return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
        case list() | tuple():
            return f"[{', '.join(map(spell, value))}]"
        case dict():
            pairs = ", ".join(f"{_spell_key(key)} = {spell(each)}" for key, each in value.items())
            return f"{{ {pairs} }}" if pairs else "{}"
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


def brief(value: object) -> str:
    return _cut(spell(value))


def top_of(path: str) -> str:
    return f"{printable(path)}:"


def at_key(place: str, key: str) -> str:
    return f"{place}{' ' if place.endswith(':') else '.'}{_cut(_spell_key(key))}"


def mistake(place: str, problem: str) -> InvalidArgument:
    return InvalidArgument(f"{place.removesuffix(':')}: {printable(problem)}")


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, or nothing."""
    folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:MAX_SHOWN_CHARACTERS], folded, n=1)
    return f" Did you mean {brief(folded[close[0]])}?" if close else ""


def listing(names: Iterable[str]) -> str:
    shown = list(names)
    more = ", ..." if len(shown) > MAX_LISTED_NAMES else ""
    return ", ".join(shown[:MAX_LISTED_NAMES]) + more or "none"


def _spell_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else spell(key)


def _cut(text: str) -> str:
    return text if len(text) <= MAX_SHOWN_CHARACTERS else text[:MAX_SHOWN_CHARACTERS] + "..."
