"""The forms that a value can take. Each reads every spelling, and describes it as JSON Schema.

Both use the same patterns, which therefore keep to what Python and JavaScript have in common.
"""

import math
import re
import shlex
from abc import ABC, abstractmethod
from decimal import Decimal
from typing import Any

from actorcomm.config.wording import at_key, brief, mistake, nearest
from actorcomm.errors import InvalidArgument

Schema = dict[str, Any]

LONGEST_TIME_S = 1e9
SECONDS_IN = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Decimal("0.001")),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], Decimal(1)),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], Decimal(60)),
    **dict.fromkeys(["h", "hr", "hour", "hours"], Decimal(3600)),
    **dict.fromkeys(["d", "day", "days"], Decimal(86400)),
}


class Form(ABC):
    wanted: str  # It follows "must be".

    @abstractmethod
    def read(self, value: object, place: str) -> Any: ...

    @abstractmethod
    def schema(self, definitions: Schema) -> Schema:
        """A table adds itself to `definitions`, since it may contain its like."""

    def refuse(self, value: object, place: str, hint: str = "") -> InvalidArgument:
        return mistake(place, f"must be {self.wanted}; got {brief(value)}.{hint}")


def _any_spelling(*words: str) -> str:
    def either(letter: str) -> str:
        return "[-_ ]" if letter == "_" else f"[{letter}{letter.upper()}]"

    return "|".join("".join(map(either, word)) for word in words)


def _padded(pattern: str) -> str:
    return f"^ *(?:{pattern}) *$"


def _find_word(value: object, words: tuple[str, ...]) -> str | None:
    if not isinstance(value, str):
        return None
    return next((w for w in words if re.fullmatch(_padded(_any_spelling(w)), value)), None)


class Flag(Form):
    wanted = "true or false, without quotes"

    def read(self, value: object, place: str) -> bool:
        if not isinstance(value, bool):
            raise self.refuse(value, place)
        return value

    def schema(self, definitions: Schema) -> Schema:
        return {"type": "boolean"}


class Text(Form):
    def __init__(self, wanted: str, pattern: str = r"^[^\x00]+$") -> None:
        self.wanted, self._pattern = wanted, pattern

    def read(self, value: object, place: str) -> str:
        if not isinstance(value, str) or not re.fullmatch(self._pattern, value):
            raise self.refuse(value, place)
        return value

    def schema(self, definitions: Schema) -> Schema:
        return {"type": "string", "pattern": self._pattern}


class Choice(Form):
    def __init__(self, *words: str) -> None:
        self.wanted, self.words = f"one of {', '.join(words)}", words

    def read(self, value: object, place: str) -> str:
        if (word := _find_word(value, self.words)) is None:
            hint = nearest(value, self.words) if isinstance(value, str) else ""
            raise self.refuse(value, place, hint)
        return word

    def schema(self, definitions: Schema) -> Schema:
        # The list is what an editor offers.
        spelled = {"type": "string", "pattern": _padded(_any_spelling(*self.words))}
        return {"anyOf": [{"enum": list(self.words)}, spelled]}


class Count(Form):
    _DIGITS = _padded("[0-9]{1,18}")

    def __init__(self, least: int) -> None:
        self.wanted, self._least = f"a whole number, {least} or more", least

    def read(self, value: object, place: str) -> int:
        number = value
        if isinstance(value, float) and value.is_integer():
            number = int(value)
        if isinstance(value, str) and re.fullmatch(self._DIGITS, value):
            number = int(value)
        if type(number) is not int or number < self._least:
            raise self.refuse(value, place)
        return number

    def schema(self, definitions: Schema) -> Schema:
        return {"type": ["integer", "string"], "minimum": self._least, "pattern": self._DIGITS}


class Time(Form):
    """In seconds. Each of `words` stands for a time."""

    _SPELLED = _padded(
        r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+) *(" + _any_spelling(*SECONDS_IN) + ")?"
    )

    def __init__(self, least: float = 0.0, most: float = LONGEST_TIME_S, **words: float) -> None:
        self._least, self._most, self._words = least, most, words
        self.wanted = f'a time from {least:g} to {most:,.0f} seconds, such as 5, "500ms" or "2m"'
        self.wanted += "".join(f', or "{word}"' for word in words)

    def read(self, value: object, place: str) -> float:
        if (word := _find_word(value, tuple(self._words))) is not None:
            return self._words[word]
        seconds = value
        if isinstance(value, str) and (match := re.fullmatch(self._SPELLED, value)):
            seconds = float(Decimal(match[1]) * SECONDS_IN[(match[2] or "s").lower()])
        if isinstance(seconds, int | float) and not isinstance(seconds, bool):
            is_endless = seconds == math.inf and "infinity" in self._words
            if is_endless or self._least <= seconds <= self._most:
                return abs(float(seconds))  # TOML has a -0.0.
        hint = nearest(value, self._words) if isinstance(value, str) else ""
        raise self.refuse(value, place, hint)

    def schema(self, definitions: Schema) -> Schema:
        number = {"type": "number", "minimum": self._least}
        if "infinity" not in self._words:
            number["maximum"] = self._most
        definitions["time"] = {"type": "string", "pattern": self._SPELLED}
        words = Choice(*self._words).schema(definitions)["anyOf"] if self._words else []
        return {"anyOf": [number, {"$ref": "#/definitions/time"}, *words]}


class Word(Form):
    """Text for another parser, without the spaces around it. A whole number may lack its quotes."""

    def __init__(self, wanted: str, *, or_number: bool = False) -> None:
        self.wanted, self._or_number = wanted, or_number

    def read(self, value: object, place: str) -> str:
        if isinstance(value, str) or (self._or_number and type(value) is int):
            return str(value).strip()
        raise self.refuse(value, place)

    def schema(self, definitions: Schema) -> Schema:
        return {"type": ["string", "integer"] if self._or_number else "string"}


class Words(Form):
    """A list of them, or one text with commas."""

    def __init__(self, word: Word) -> None:
        self.wanted, self._word = f"{word.wanted}, or a list of them", word

    def read(self, value: object, place: str) -> tuple[str, ...]:
        if isinstance(value, list):
            texts = [self._word.read(each, f"{place}[{n}]") for n, each in enumerate(value)]
        else:
            texts = [self._word.read(value, place)]
        entry = re.compile(r"(?:^|,)\s*(\w+://[^/]*/[^,]*|[^,]*)")  # A URL may list hosts itself.
        return tuple(word.strip() for text in texts for word in entry.findall(text))

    def schema(self, definitions: Schema) -> Schema:
        word = self._word.schema(definitions)
        return {"anyOf": [word, {"type": "array", "items": word}]}


class Argument(Form):
    """What a process is handed as text."""

    wanted = "text without a NUL character, or a number"

    def read(self, value: object, place: str) -> str:
        if type(value) not in (str, int, float) or "\0" in str(value):
            raise self.refuse(value, place)
        return str(value)

    def schema(self, definitions: Schema) -> Schema:
        return {"type": ["string", "number"], "pattern": r"^[^\x00]*$"}


class Command(Form):
    wanted = 'a command, such as "python train.py" or ["python", "train.py"]'
    _QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.S)
    _OPERATOR = re.compile(r"[|&;<>`]|\$[\w{(]|(?<!\S)[#~]")

    def read(self, value: object, place: str) -> tuple[str, ...]:
        try:
            words = shlex.split(value.replace("\\\n", "")) if isinstance(value, str) else value
        except ValueError as error:
            raise self.refuse(value, place, f" {error}.") from None
        if not isinstance(words, list) or not words or words[0] == "":
            raise self.refuse(value, place)
        unquoted = self._QUOTED.sub("_", value) if isinstance(value, str) else ""
        if operator := self._OPERATOR.search(unquoted):
            hint = (
                f' No shell runs it, so put {operator[0][0]} in quotes, or use ["sh", "-c", "..."].'
            )
            raise self.refuse(value, place, hint)
        return tuple(Argument().read(word, f"{place}[{n}]") for n, word in enumerate(words))

    def schema(self, definitions: Schema) -> Schema:
        words = {"type": "array", "minItems": 1, "items": Argument().schema(definitions)}
        return {"anyOf": [{"type": "string", "pattern": r"\S"}, words]}


class Environment(Form):
    wanted = 'a table, such as { OMP_NUM_THREADS = "1" }'
    _NAME = Text('a name without "="', r"^[^=\x00]+$")

    def read(self, value: object, place: str) -> dict[str, str]:
        if not isinstance(value, dict):
            raise self.refuse(value, place)
        return {
            self._NAME.read(name, at_key(place, name)): Argument().read(each, at_key(place, name))
            for name, each in value.items()
        }

    def schema(self, definitions: Schema) -> Schema:
        return {
            "type": "object",
            "propertyNames": self._NAME.schema(definitions),
            "additionalProperties": Argument().schema(definitions),
        }


class Verbatim(Form):
    wanted = "a table, such as { start = 1 }"

    def read(self, value: object, place: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.refuse(value, place)
        return value

    def schema(self, definitions: Schema) -> Schema:
        return {"type": "object"}


class Version(Count):
    def __init__(self, newest: int) -> None:
        super().__init__(1)
        self._newest = newest

    def read(self, value: object, place: str) -> int:
        if (version := super().read(value, place)) > self._newest:
            problem = f"is {brief(version)}, and this release reads up to {self._newest}"
            raise mistake(place, f"{problem}. Upgrade actorcomm.")
        return version

    def schema(self, definitions: Schema) -> Schema:
        return super().schema(definitions) | {"maximum": self._newest}
