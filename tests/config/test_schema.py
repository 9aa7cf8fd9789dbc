"""The JSON Schema and the manual against the reader, and its choices against the runtime's."""

import inspect
import json
import random
import re
import tomllib
from typing import get_args

import jsonschema

from actorcomm import config
from actorcomm.actors import Child, Pool, Supervisor, child, policy
from actorcomm.config import schema
from actorcomm.config.tables import Table, keys_of
from actorcomm.errors import InvalidArgument
from actorcomm.protocol.messages import OnFailure
from actorcomm.transports.assembly import TRANSPORTS
from tests.config.samples import VERSION_1, RandomTrees
from tests.jobs import ROOT

VALIDATOR = jsonschema.Draft7Validator(config.json_schema())
ODD = [
    -1,
    0,
    2,
    1.5,
    True,
    "",
    "x",
    "a/b",
    "5 S",
    "5 weeks",
    "One For All",
    "TEMPORARY",
    [],
    [[]],
    {},
]


def test_the_published_copy_is_current():
    published = json.loads((ROOT / "docs/tree.schema.json").read_text())
    assert published == config.json_schema(), "run actorcomm check --schema > docs/tree.schema.json"
    jsonschema.Draft7Validator.check_schema(published)


def test_it_accepts_every_spelling():
    for seed in range(40):
        assert VALIDATOR.is_valid(RandomTrees(random.Random(seed)).tree()[1]), seed


def tables_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from tables_in(each)


def test_it_agrees_with_the_reader_on_changed_files():
    chance, verdicts = random.Random(0), []
    for _ in range(400):
        document = tomllib.loads(VERSION_1)
        table = chance.choice(list(tables_in(document)))
        key = chance.choice([*table, "unknown", "actor", "children"])
        table[key] = chance.choice(ODD)
        if chance.random() < 0.15:
            del table[key]
        try:
            Table(config.Tree).read(document, "file:")
            verdicts.append(True)
        except InvalidArgument:
            verdicts.append(False)
        assert VALIDATOR.is_valid(document) == verdicts[-1], (key, table)
    assert 50 < sum(verdicts) < 350


def test_choices_and_defaults_are_the_runtimes():
    assert get_args(schema.Strategy) == policy.STRATEGIES
    assert get_args(schema.AutoShutdown) == policy.AUTO_SHUTDOWNS
    assert get_args(schema.Restart) == child.RESTARTS
    assert get_args(schema.Transport) == TRANSPORTS
    assert get_args(schema.OnFailure) == get_args(OnFailure)
    pairs = {Child: config.ActorSpec, Supervisor: config.SupervisorSpec, Pool: config.PoolSpec}
    for runtime, spec in pairs.items():
        for name, parameter in inspect.signature(runtime).parameters.items():
            if parameter.default is not parameter.empty and name != "kwargs":
                assert keys_of(spec)[name].default == parameter.default, name


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/config.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", manual, re.M))))
    for spec in (config.NodeSpec, config.RankSpec, *get_args(config.ChildSpec)):
        assert set(keys_of(spec)) <= listed
