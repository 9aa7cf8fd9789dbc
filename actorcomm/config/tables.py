"""Tables, read into the structs whose annotations declare their keys."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, get_type_hints

import msgspec

from actorcomm.config.forms import Form, Schema
from actorcomm.config.wording import at_key, brief, listing, mistake, nearest


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    noun: ClassVar[str]

    where: str = ""  # its place in the file, with which a message about it begins


class Key(NamedTuple):
    """In a field's annotation. A field that is a `Spec` and has none lends its keys instead."""

    form: Form
    description: str
    is_required: bool = False
    default: Any = None


@functools.cache
def _own_keys(kind: type[Spec]) -> dict[str, Key | type[Spec]]:
    hints, keys = get_type_hints(kind, include_extras=True), {}
    for field in msgspec.structs.fields(kind):
        hint = hints[field.name]
        if key := next(iter(getattr(hint, "__metadata__", ())), None):
            default = field.default if isinstance(field.default, str | int | float) else None
            keys[field.name] = key._replace(is_required=field.required, default=default)
        elif isinstance(hint, type) and issubclass(hint, Spec):
            keys[field.name] = hint
    return keys


@functools.cache
def keys_of(kind: type[Spec]) -> dict[str, Key]:
    keys: dict[str, Key] = {}
    for name, key in _own_keys(kind).items():
        keys |= {name: key} if isinstance(key, Key) else keys_of(key)
    return keys


def _respell(table: Mapping[str, Any], known: Collection[str], place: str, noun: str) -> Schema:
    respelled = {}
    for written, value in table.items():
        if (name := written.replace("-", "_")) not in known:
            problem = f"{noun} has no such key.{nearest(name, known)}"
            raise mistake(at_key(place, written), f"{problem} Its keys are {listing(known)}.")
        if name in respelled:
            raise mistake(at_key(place, name), 'is given twice, with "-" and "_". Remove one.')
        respelled[name] = value
    return respelled


class Table(Form):
    """`defaults` stand in for required keys."""

    wanted = "a table, under a header with single brackets or in { }"

    def __init__(self, kind: type[Spec], **defaults: str) -> None:
        self._kind, self._defaults = kind, defaults

    def read(self, value: object, place: str) -> Any:
        if not isinstance(value, dict):
            raise self.refuse(value, place)
        given = _respell(value, keys_of(self._kind), place, self._kind.noun)
        return _fill(self._kind, self._defaults | given, place)

    def schema(self, definitions: Schema) -> Schema:
        title = "-".join([self._kind.__name__.removesuffix("Spec"), *self._defaults.values()])
        if title not in definitions:
            definitions[title] = {}
            definitions[title] = self.describe(definitions)
        return {"allOf": [{"$ref": f"#/definitions/{title}"}]}

    def describe(self, definitions: Schema) -> Schema:
        keys, properties = keys_of(self._kind), {}
        for name, key in keys.items():
            described = {"description": key.description, **key.form.schema(definitions)}
            if (default := self._defaults.get(name, key.default)) is not None:
                described["default"] = default
            properties[name] = described
        # As patterns, these are accepted but not offered.
        dashed = {f"^{n.replace('_', '-')}$": each for n, each in properties.items() if "_" in n}
        return {
            "type": "object",
            "properties": properties,
            "patternProperties": dashed,
            "additionalProperties": False,
            "required": [
                n for n, key in keys.items() if key.is_required and n not in self._defaults
            ],
        }


def _fill(kind: type[Spec], given: Mapping[str, Any], place: str) -> Spec:
    values: dict[str, Any] = {"where": place}
    for name, key in _own_keys(kind).items():
        if not isinstance(key, Key):
            values[name] = _fill(key, given, place)
        elif name in given:
            values[name] = key.form.read(given[name], at_key(place, name))
        elif key.is_required:
            raise mistake(at_key(place, name), f"is missing. It must be {key.form.wanted}.")
    return kind(**values)


class Children(Form):
    """A list of tables, each of the kind whose key it has."""

    wanted = "a list of tables"

    def __init__(self, **kinds: type[Spec]) -> None:
        self._kinds = kinds

    def read(self, value: object, place: str) -> tuple[Any, ...]:
        if isinstance(value, dict):
            path = re.sub(r'\[\d+\]( \(".*?"\))?', "", place).rpartition(" ")[2]
            raise mistake(place, f"is a list, so begin each child with [[{path}]], not [{path}].")
        if not isinstance(value, list):
            raise self.refuse(value, place)
        return tuple(self._read_child(each, f"{place}[{n}]") for n, each in enumerate(value))

    def schema(self, definitions: Schema) -> Schema:
        # With `if`, an editor reports the mistake within a kind, and not that no kind fits.
        kinds = [
            {"if": {"required": [mark]}, "then": Table(kind).schema(definitions)}
            for mark, kind in self._kinds.items()
        ]
        marked = [{"required": [mark]} for mark in self._kinds]
        return {"type": "array", "items": {"type": "object", "oneOf": marked, "allOf": kinds}}

    def _read_child(self, table: object, place: str) -> Any:
        if not isinstance(table, dict):
            raise mistake(place, f"must be a table with a name; got {brief(table)}.")
        if isinstance(name := table.get("name"), str):
            place = f"{place} ({brief(name)})"
        marks = [mark for mark in self._kinds if mark in table]
        if len(marks) == 1:
            return Table(self._kinds[marks[0]]).read(table, place)
        if marks:
            kinds = " and ".join(f"{mark} (for {self._kinds[mark].noun})" for mark in marks)
            raise mistake(place, f"has both {kinds}. Keep one, or make two children.")
        known = {name: None for kind in self._kinds.values() for name in keys_of(kind)}
        _respell(table, known, place, "a child here")
        kinds = ", ".join(f"{mark} (for {kind.noun})" for mark, kind in self._kinds.items())
        raise mistake(place, f"does not say what it is. Add one of {kinds}.")
