"""docs/api.md pins the public surface, so that a change to it shows in a diff."""

import ast
import difflib
import importlib
import inspect
import re
import tomllib
from dataclasses import fields

import pytest

import actorcomm as ac
from actorcomm.spawning.program import ConnectOptions
from actorcomm.training.options import Options, TrainerOptions
from tests.jobs import ROOT
from tests.surface import interfaces, library
from tests.surface.page import PATH, write_page

PUBLIC = ("actorcomm", *library.MODULES)
# By these a node and its own processes talk.
PRIVATE_VARIABLES = {"NODE", "JOB", "LOCAL_RANK", "DEVICE", "HOST", "TREE", "LOG_PIPE"}


@pytest.fixture(scope="module")
def page():
    return write_page()


def test_the_reference_is_current(page):
    kept = PATH.read_text("utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(kept, page.splitlines(), n=0, lineterm=""))
    assert not changes, f"if this is meant, run `python -m tests.surface`:\n{changes}"


def test_every_public_name_has_a_docstring(page):
    assert [line for line in page.splitlines() if library.NO_DOCSTRING in line] == []


def test_the_typed_options_are_those_that_are_taken():
    taken = {field.name for field in fields(Options)} - {"global_batch"}
    assert TrainerOptions.__annotations__.keys() == taken
    assert ConnectOptions.__annotations__.keys() == inspect.signature(ac.connect).parameters.keys()


def test_the_examples_and_the_manual_import_only_what_is_public():
    programs = [path.read_text("utf-8") for path in (ROOT / "examples").rglob("*.py")]
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        programs += re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S)
    imported = set()
    for node in (node for program in programs for node in ast.walk(ast.parse(program))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = [node.module] if isinstance(node, ast.ImportFrom) else []
            imported |= {".".join([*module, each.name]) for each in node.names}
    public = {f"{name}.{each}" for name in PUBLIC for each in importlib.import_module(name).__all__}
    assert {name for name in imported if name.startswith("actorcomm")} - public <= {*PUBLIC}


def test_every_environment_variable_is_either_public_or_known_to_be_private():
    texts = (path.read_text("utf-8") for path in (ROOT / "actorcomm").rglob("*.py"))
    found = {name for text in texts for name in re.findall(r'"ACTORCOMM_(\w+)"', text)}
    assert {f"ACTORCOMM_{name}" for name in found - PRIVATE_VARIABLES} == {*interfaces.VARIABLES}


def test_every_key_of_a_tree_file_is_in_a_fixture():
    def keys_in(value):
        if isinstance(value, dict):
            yield from (key.replace("-", "_") for key in value)
            value = [*value.values()]
        for each in value if isinstance(value, list) else ():
            yield from keys_in(each)

    keys = {key for table in interfaces.keys_by_table().values() for key in table}
    fixtures = (ROOT / "tests/config").glob("version-*.toml")
    assert keys <= {*keys_in([tomllib.loads(path.read_text("utf-8")) for path in fixtures])}
