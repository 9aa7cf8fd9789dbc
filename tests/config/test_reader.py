"""Reading tree files, and what is said about a mistake."""

import datetime
import json
import math
import random

import pytest

from actorcomm import config
from actorcomm.errors import InvalidArgument
from tests.config.samples import ACTOR, RANKS, TRAINERS, VERSION_1, RandomTrees, placeless, toml


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "tree.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.read_tree(tmp_path / "tree.toml")

    return read


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n")], ids=len)
def test_version_1_still_opens(read, text):
    counter = {"actor": "my_app:Counter"}
    template = config.ActorSpec(name="worker", restart="temporary", **counter)
    pool = config.PoolSpec(name="workers", template=template, max_restarts=10)
    children = (
        config.ActorSpec(
            name="zähler",
            kwargs={"start": 1},
            shutdown=0,
            backoff=0.5,
            max_backoff=8,
            mailbox=100,
            **counter,
        ),
        config.NestedSpec(
            name="services",
            shutdown=math.inf,
            supervisor=config.SupervisorSpec(strategy="one_for_all", children=(pool,)),
        ),
        config.RanksSpec(
            name="trainers",
            ranks=2,
            command=("python", "train.py", "--title", "run 1"),
            restart="transient",
            significant=True,
            restarts=5,
            devices=("0", "cpu"),
            env={"OMP_NUM_THREADS": "2"},
        ),
    )
    clock = config.ActorSpec(name="clock", kwargs={"start": datetime.date(2024, 2, 29)}, **counter)
    expected = config.Tree(
        node=config.NodeSpec(
            name="lab-1",
            listen="127.0.0.1:29500",
            join=("127.0.0.1:29400", "127.0.0.1:29500"),
            advertise="127.0.0.1",
            ports="29501-29510",
            tls=True,
            min_ranks=4,
            join_timeout=120,
            node_timeout=20,
        ),
        supervisor=config.SupervisorSpec(
            strategy="rest_for_one",
            max_restarts=3,
            period=3600,
            auto_shutdown="any_significant",
            dead_letters="zähler",
            children=children,
        ),
        rank=config.RankSpec(
            strategy="one_for_one",
            max_restarts=7,
            period=2.5,
            on_failure="shrink",
            transport="tcp",
            failure_timeout=5,
            op_timeout=600,
            children=(clock,),
        ),
    )
    assert placeless(read(text)) == placeless(expected)


def test_what_is_not_given_stays_open(tmp_path, monkeypatch):
    (tmp_path / "bäume.toml").write_text(TRAINERS)
    monkeypatch.chdir(tmp_path)
    tree = config.read_tree("bäume.toml")
    assert (tree.path, tree.folder) == (str(tmp_path / "bäume.toml"), tmp_path)
    assert (tree.ranks.restart, tree.ranks.significant, tree.ranks.restarts) == (None,) * 3
    assert (tree.rank.strategy, tree.rank.period, tree.rank.op_timeout) == (None,) * 3


COUNTER = 'supervisor.children[0] ("counter")'
POOL = '[[supervisor.children]]\nname = "p"\n'
IN_RANK = ACTOR.replace("supervisor", "rank")
MISTAKES = [
    ("# nothing\n", "is empty"),
    (ACTOR.encode("utf-16"), "UTF-16", "Save it as UTF-8"),
    (ACTOR.encode("utf-16-le"), "UTF-16"),
    ('[node]\nname = "läb"'.encode("cp1252"), "line 2 is not in UTF-8"),
    ("[supervisor]\nperiod = 5s\n", "Line 2 is `period = 5s`", "needs quotes"),
    ('[node]\nname = "lab', "Line 2"),
    ("[node]\nname = “lab”", "straight quotes"),
    ("version =\xa01", r"=\xa01", "invisible"),
    ("[node]\rtls = true\r", "line ends"),
    ("version = 2\n[future]", "version: is 2", "Upgrade"),
    ("version = 0", "version: must be"),
    ("[supervisors]", "supervisors: ", 'Did you mean "supervisor"?'),
    ("[[node]]", "node: must be a table"),
    ("[node]\ntls = 'true'", 'node.tls: must be true or false, without quotes; got "true"'),
    ("[node]\nmin-ranks = 1\nmin_ranks = 2", "node.min_ranks: is given twice"),
    ("[node]\njoin = ['a', 1]", "node.join[1]: "),
    ("[node]\nnode_timeout = '500ms'", "node.node_timeout: must be a time from 1 "),
    ("[supervisor]\nperiod = nan", "supervisor.period: ", "got nan"),
    ("[supervisor]\nperiod = 0", "supervisor.period: "),
    ("[supervisor]\nperiod = '1,5s'", 'got "1,5s"'),
    ("[supervisor]\nmax_restarts = true", "got true"),
    ("[supervisor]\nmax_restarts = 1.5", "got 1.5"),
    ("[supervisor]\nstrategy = 'one_4_all'", 'Did you mean "one_for_all"?'),
    ("[supervisor]\ndead_letters = 'countr'\n" + ACTOR, 'Did you mean "counter"?'),
    ("[supervisor]\nchildren = ['a']", 'children[0]: must be a table with a name; got "a"'),
    ("[supervisor.children]\nname = 'a'", "with [[supervisor.children]], not"),
    ("[supervisor.children]\n[supervisor.children]", "Line 2", "double brackets"),
    (POOL + "[supervisor.children.children]", "with [[supervisor.children.children]], not"),
    (ACTOR + "restart = 'transiant'", f"{COUNTER}.restart: ", '"transiant"', 'mean "transient"'),
    (ACTOR + "shutdown = -1", f"{COUNTER}.shutdown: ", "got -1"),
    (ACTOR + "shutdown = 'infinite'", 'Did you mean "infinity"?'),
    (ACTOR + "backoff = inf", f"{COUNTER}.backoff: "),
    (ACTOR + "backoff = '1m'", "60 s is above max_backoff, which is 30 s"),
    (ACTOR + "mailbox = 0", f"{COUNTER}.mailbox: "),
    (ACTOR + "kwarg = {}", f"{COUNTER}.kwarg: an actor has no", 'Did you mean "kwargs"?'),
    (ACTOR + "kwargs = [1]", f"{COUNTER}.kwargs: must be a table"),
    (ACTOR + "significant = true", "a permanent child"),
    (ACTOR + "significant = true\nrestart = 'transient'", "auto_shutdown"),
    (ACTOR + "ranks = 2", f"{COUNTER}: has both actor", "ranks"),
    (ACTOR + ACTOR, 'children[1] ("counter").name: children[0] is named'),
    (ACTOR.replace(":", "."), f'{COUNTER}.actor: must be "module:Class"'),
    (ACTOR.replace("actor", "actr"), 'Did you mean "actor"?'),
    (ACTOR.replace("name", "#"), "children[0].name: is missing"),
    (ACTOR.replace('"counter"', '"a/\\u001b"'), r'got "a/\x1b"'),
    (POOL, '("p"): does not say what it is'),
    (POOL + "template = {}", '("p").template.actor: is missing'),
    (POOL + "template = {actor = 'a:B', significant = true}", ".template.significant: "),
    (RANKS, ".command: is missing"),
    (RANKS + "command = ' '", ".command: must be"),
    (RANKS + 'command = "python \'a"', "No closing quotation"),
    (RANKS + "command = 'python a.py >log'", "No shell runs it"),
    (RANKS + 'command = ["a", "\\u0000"]', ".command[1]: "),
    (TRAINERS + "devices = 0", ".devices: lists 1 for 2 ranks"),
    (TRAINERS + "env = {A = true}", ".env.A: "),
    (TRAINERS + TRAINERS.replace("trainers", "more"), '("more").ranks: only one'),
    (TRAINERS.replace("supervisor", "rank"), "a rank cannot have ranks"),
    (IN_RANK.replace("counter", "optimizer"), 'rank.children[0] ("optimizer").name: '),
    (IN_RANK + "significant = true", "no child can end"),
    (IN_RANK + f"kwargs.a = '{'x' * 100_000}'", "rank: takes more than the 100,000 bytes"),
    ("#" * 2**20 + "\n", "at most 1,048,576 bytes"),
    ("a = " + "[" * 70 + "]" * 70, "64 deep"),
    ("a = " + "[" * 5000, "64 deep"),
    ("a" + ".a" * 100 + " = 1", "64 deep"),
    ("version = " + "9" * 5000, "1024 bits"),
    ("version = 0x" + "f" * 5000, "1024 bits"),
]


@pytest.mark.parametrize("case", MISTAKES, ids=lambda case: case[1])
def test_a_mistake_is_named(read, tmp_path, case):
    with pytest.raises(InvalidArgument) as raised:
        read(case[0])
    assert str(raised.value).startswith(f"{tmp_path}/tree.toml: ")
    for words in case[1:]:
        assert words in str(raised.value)


def test_a_path_that_is_no_file(tmp_path):
    (tmp_path / "tree.toml").touch()
    with pytest.raises(InvalidArgument, match=r'tre.toml: there is no such file.*"tree.toml"'):
        config.read_tree(tmp_path / "tre.toml")
    with pytest.raises(InvalidArgument, match="is a folder"):
        config.read_tree(tmp_path)


def test_random_trees_read_back_in_any_spelling(read):
    for seed in range(150):
        meant, written = RandomTrees(random.Random(seed)).tree()
        tree = read(toml(written))
        assert placeless(tree) == placeless(meant), seed
        assert config.rank_from_json(config.rank_to_json(tree.rank)) == tree.rank, seed


def test_every_toml_value_reaches_a_rank_through_strict_json(read):
    values = "nan, -inf, 1979-05-27T07:32:00.5-07:00, 1979-05-27 07:32:00, 07:32:00, 'é', 1.0"
    rank = read(IN_RANK + f"kwargs.values = [{values}, '1979-05-27', {2**70}]").rank
    text = config.rank_to_json(rank)
    json.loads(text.encode("ascii"), parse_constant=pytest.fail)
    assert repr(config.rank_from_json(text)) == repr(rank)


def test_damaged_files_give_only_our_error(read):
    chance, messages = random.Random(0), []
    for _ in range(600):
        data = bytearray(VERSION_1.encode())
        at, source = chance.randrange(len(data)), chance.randrange(len(data))
        patch = chance.choice([b"", chance.randbytes(1), data[source : source + 12], b"\n", b"-"])
        data[at : at + chance.randrange(6)] = patch
        try:
            read(bytes(data))
        except InvalidArgument as error:
            messages.append(str(error))
    assert 300 < len(messages) < 600
    assert all("tree.toml: " in message and message.isprintable() for message in messages)
