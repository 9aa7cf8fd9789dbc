"""Tree files for the tests: a project's folder, and random trees in random spellings."""

import datetime
import json
import math
import re
import shlex
from pathlib import Path

import msgspec

from actorcomm import config

VERSION_1 = (Path(__file__).parent / "version-1.toml").read_text("utf-8")
ACTOR = '[[supervisor.children]]\nname = "counter"\nactor = "my_app:Counter"\n'
RANKS = '[[supervisor.children]]\nname = "trainers"\nranks = 2\n'
TRAINERS = RANKS + 'command = "python train.py"\n'
MY_APP = """
import abc
import actorcomm as ac

class Counter(ac.Actor):
    def __init__(self, start=0):
        self.count = start

    async def handle(self, message):
        return self.count

class Needy(ac.Actor):
    def __init__(self, path): ...

class Open(ac.Actor):
    def __init__(self, **anything): ...

class Abstract(ac.Actor, abc.ABC):
    @abc.abstractmethod
    def work(self): ...

def function(): ...
"""


def project(folder, text):
    (folder / "my_app.py").write_text(MY_APP)
    (folder / "train.py").touch()
    (folder / "tree.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "tree.toml"


def placeless(value):
    """As plain data, without the places in the file."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value).items()
        return type(value), {k: placeless(v) for k, v in fields if k not in ("where", "path")}
    return tuple(map(placeless, value)) if isinstance(value, tuple) else value


def toml(document):
    return "".join(f"{_inline(key)} = {_inline(value)}\n" for key, value in document.items())


def _inline(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)} = {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


class RandomTrees:
    """Each method gives what is meant, and one way to write it."""

    NAMES = ("a", "zähler", "名前", "two words", 'q"uote', "e\x1b[2J", "x#", "[b]", "c:")
    VALUES = (1, -2.5, "5s", True, math.inf, datetime.date(2024, 2, 29), [{"$": "1"}], {"a-b": []})

    def __init__(self, random):
        self.random = random

    def tree(self):
        self.has_ranks = False
        keys = {
            "version": (1, 1),
            "node": self.node(),
            "supervisor": self.supervisor(0),
            "rank": self.rank(),
        }
        return self.table(config.Tree, {"supervisor": keys.pop("supervisor")}, keys)

    def table(self, kind, required, optional):
        keys = [*required.items(), *(k for k in optional.items() if self.random.random() < 0.6)]
        self.random.shuffle(keys)
        written = {key.replace("_", self.random.choice("_-")): pair[1] for key, pair in keys}
        return kind(**{key: pair[0] for key, pair in keys}), written

    def choice(self, *words):
        word = self.random.choice(words)
        spelled = re.sub("_", lambda _: self.random.choice("_- "), word)
        return word, self.random.choice([str, str.upper, str.title])(spelled)

    def count(self):
        number = self.random.randint(1, 99)
        return number, self.random.choice([int, float, str])(number)

    def time(self, choices=(3, 90, 1800)):
        s = self.random.choice(choices)
        spellings = [s, float(s), str(s), f"{s}s", f"{s * 1000}ms", f"{s / 60} M", f" {s} seconds"]
        return float(s), self.random.choice(spellings + [f"{s / 3600}h"] * (s >= 90))

    def words(self, words):
        return tuple(words), self.random.choice([words, ",".join(words), " , ".join(words)])

    def budget(self):
        return {"max_restarts": self.count(), "period": self.time()}

    def strategy(self):
        return {"strategy": self.choice("one_for_one", "one_for_all", "rest_for_one")}

    def node(self):
        keys = {"join": self.words(["lab-0", "[::1]:4000"]), "ports": ("29501", 29501)}
        keys |= {"min_ranks": self.count(), "join_timeout": self.time(), "tls": (True, True)}
        keys |= {"metrics": ("9400", 9400), "log_format": self.choice("text", "json")}
        keys |= {"trace": ("t.json", "t.json"), "log_dir": ("my logs", "my logs")}
        return self.table(config.NodeSpec, {}, keys | {"name": ("läb", "läb")})

    def rank(self):
        self.has_ranks = True
        keys = {"on_failure": self.choice("raise", "shrink"), "op_timeout": self.time()}
        keys |= {"transport": self.choice("auto", "nccl"), "children": self.children(1)}
        return self.table(config.RankSpec, {}, keys | self.budget() | self.strategy())

    def supervisor(self, depth):
        keys = {"auto_shutdown": self.choice("never", "all_significant")}
        required = {"children": self.children(depth)}
        return self.table(config.SupervisorSpec, required, keys | self.budget() | self.strategy())

    def children(self, depth):
        names = self.random.sample(self.NAMES, self.random.randrange(4 - depth))
        pairs = [self.child(name, depth) for name in names]
        return tuple(pair[0] for pair in pairs), [pair[1] for pair in pairs]

    def child(self, name, depth, kind=None):
        endless = (math.inf, self.choice("infinity")[1])
        brutal = (0.0, self.choice("brutal_kill")[1])
        required = {"name": (name, name)}
        keys = {
            "restart": self.choice("permanent", "transient", "temporary"),
            "shutdown": self.random.choice([self.time(), endless, brutal]),
            "backoff": self.time([0, 3]),
            "max_backoff": self.time(),
            "mailbox": self.count(),
        }
        kind = kind or self.random.choice(["actor", "nested", "pool", "ranks"])
        if kind == "nested":
            meant, written = self.supervisor(depth + 1)
            spec, own = self.table(config.NestedSpec, required | {"supervisor": (meant, 0)}, keys)
            del own["supervisor"]
            return spec, own | written
        if kind == "pool":
            required["template"] = self.child("each", depth, "actor")
            return self.table(config.PoolSpec, required, keys | self.budget())
        if kind == "ranks" and not self.has_ranks:
            self.has_ranks, words = True, ["python", "träin it.py", "a>b", "it's"]
            command = (tuple(words), self.random.choice([words, shlex.join(words)]))
            keys |= {"devices": self.words(["0", "cpu"]), "env": ({"a-B": "1"}, {"a-B": 1})}
            return self.table(
                config.RanksSpec, required | {"ranks": (2, 2), "command": command}, keys
            )
        kwargs = dict(zip(["a-b", "$", "$$c"], self.random.sample(self.VALUES, 3), strict=True))
        required["actor"] = ("my_app:Open", "my_app:Open")
        return self.table(config.ActorSpec, required, keys | {"kwargs": (kwargs, kwargs)})
