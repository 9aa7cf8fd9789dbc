"""The dataclasses that may travel. Nothing else is ever built from a name on the wire."""

import dataclasses
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar, overload

from actorcomm.errors import InvalidArgument

MAX_NAME_LENGTH = 255

Class = TypeVar("Class", bound=type)


class Entry(NamedTuple):
    cls: type
    name: str
    fields: tuple[str, ...]
    signature: str  # the fields, as they are compared between two nodes


by_class: dict[type, Entry] = {}
by_name: dict[str, Entry] = {}


@overload
def message(cls: Class, /, *, name: str | None = None) -> Class: ...
@overload
def message(*, name: str | None = None) -> Callable[[Class], Class]: ...
def message(
    cls: Class | None = None, /, *, name: str | None = None
) -> Class | Callable[[Class], Class]:
    """Let a dataclass travel between nodes, each of which must register it.

    They know it by `name`, or else by the class's own name, without its module.
    """
    if cls is None:
        return lambda cls: message(cls, name=name)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise InvalidArgument(
            f"{cls!r} is no dataclass; write @actorcomm.message above @dataclasses.dataclass, "
            "and give a name as name=..."
        )
    name = cls.__name__ if name is None else name
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgument(f"name must be text of 1 to {MAX_NAME_LENGTH} letters; got {name!r}")
    if (taken := by_name.get(name)) is not None and _origin(taken.cls) != _origin(cls):
        raise InvalidArgument(
            f"{taken.cls.__module__}.{taken.cls.__qualname__} is already the message {name!r}; "
            f"register {cls.__module__}.{cls.__qualname__} with @actorcomm.message(name=...)"
        )
    fields = tuple(sorted(field.name for field in dataclasses.fields(cls)))
    by_class[cls] = by_name[name] = Entry(cls, name, fields, ", ".join(fields))
    return cls


def _origin(cls: type) -> tuple[str, str]:
    """The same for a class that is defined again, as when `__main__` is also imported."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file or cls.__module__, cls.__qualname__
