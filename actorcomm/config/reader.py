"""From a file's bytes to a checked `Tree`."""

import contextlib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from actorcomm.config.rules import check_tree
from actorcomm.config.schema import Tree
from actorcomm.config.tables import Table, keys_of
from actorcomm.config.wording import MAX_SHOWN_CHARACTERS, at_key, mistake, nearest, top_of

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64  # of tables and lists; a supervisor takes two
MAX_INTEGER_BITS = 1024

_TOO_DEEP = f"tables and lists are nested more than {MAX_DEPTH} deep. Flatten them."
_TOO_LONG = f"a number has more than {MAX_INTEGER_BITS} bits. Write it in quotes."


def read_tree(path: str | os.PathLike[str]) -> Tree:
    """Raises `InvalidArgument`, which names the file and the key, for any mistake."""
    top = top_of(os.fspath(path))
    document = _parse(_read_text(Path(path), top), top)
    if not document:
        raise mistake(top, "the file is empty. Add a [[supervisor.children]] or a [node] table.")
    if "version" in document:  # First, since a newer file may have keys that are unknown here.
        keys_of(Tree)["version"].form.read(document["version"], at_key(top, "version"))
    tree: Tree = Table(Tree).read({"node": {}, "supervisor": {}, "rank": {}} | document, top)
    check_tree(tree)
    return msgspec.structs.replace(tree, path=str(Path(path).absolute()))


def _read_text(path: Path, top: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise mistake(top, f"there is no such file.{nearest_file(path)}") from None
    except IsADirectoryError:
        hint = nearest_file(path / "tree.toml")
        raise mistake(top, f"this is a folder. Name a TOML file.{hint}") from None
    except OSError as error:
        raise mistake(top, f"the file cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        problem = f"a tree file has at most {MAX_FILE_BYTES:,} bytes"
        raise mistake(top, f"{problem}. Keep data in files of its own, and name them in kwargs.")
    if b"\0" in data:
        raise mistake(top, "the file is in UTF-16, or is not text. Save it as UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise mistake(top, f"line {line} is not in UTF-8. Save the file as UTF-8.") from None


def nearest_file(path: Path) -> str:
    """A sentence about the file beside it whose name is closest, or nothing."""
    with contextlib.suppress(OSError, ValueError):
        return nearest(path.name, sorted(set(os.listdir(path.parent)) - {path.name}))
    return ""


def _parse(text: str, top: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise mistake(top, _explain(str(error), text)) from None
    except RecursionError:
        raise mistake(top, _TOO_DEEP) from None
    except ValueError:
        raise mistake(top, _TOO_LONG) from None
    _check_size(document, top, 0)
    return document


def _explain(error: str, text: str) -> str:
    lines = text.rstrip("\r\n").split("\n")
    found = re.search(r"\(at line (\d+), column \d+\)$", error)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line, hint = lines[number - 1].strip(" \t\r"), ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = " Use straight quotes."
    elif "\r" in line:
        hint = " Save the file with LF or CRLF line ends."
    elif not line.replace("\t", "").isprintable():
        hint = " Remove the invisible character that is shown there as an escape."
    elif error.startswith(("Cannot declare", "Cannot overwrite")) and "children]" in line:
        hint = " Begin every child with double brackets, as in [[supervisor.children]]."
    elif error.startswith(("Invalid value", "Expected newline")) and "=" in line:
        hint = ' Text needs quotes, as do times such as "5s"; true and false are in lower case.'
    return (
        f"this is not valid TOML: {error}. Line {number} is `{line[:MAX_SHOWN_CHARACTERS]}`.{hint}"
    )


def _check_size(value: object, top: str, depth: int) -> None:
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise mistake(top, _TOO_LONG)
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise mistake(top, _TOO_DEEP)
        for each in value.values() if isinstance(value, dict) else value:
            _check_size(each, top, depth + 1)
