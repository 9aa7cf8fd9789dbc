"""From a file to supervisors, and to a node's options."""

import json
import random
import sys
from pathlib import Path

import pytest

import actorcomm as ac
from actorcomm import config
from actorcomm.errors import InvalidArgument
from actorcomm.node.building import build_children, build_supervisor, node_options
from tests.config.samples import ACTOR, RANKS, TRAINERS, VERSION_1, RandomTrees, project, toml


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda text: config.read_tree(project(tmp_path, text))
    sys.modules.pop("my_app", None)


def idle(spec):
    return ac.Child(spec.name, ac.Actor)


async def test_the_built_tree_runs(read):
    tree = read(VERSION_1)
    async with build_supervisor(tree.supervisor, tree.folder, idle) as supervisor:
        assert await supervisor["zähler"].call("read") == 1
        worker = await supervisor.start_child({"start": 7}, under="services/workers")
        assert await worker.call("read") == 7
        assert [c.name for c in supervisor.status().children] == ["zähler", "services", "trainers"]
    counter, services, _ = build_children(tree.supervisor.children, tree.folder, idle)
    assert (counter.shutdown, counter.backoff, counter.mailbox) == (0, 0.5, 100)
    assert services.kwargs["strategy"] == "one_for_all"
    assert sys.path[0] == str(tree.folder)


async def test_whatever_is_read_also_starts(read):
    for seed in range(40):
        tree = read(toml(RandomTrees(random.Random(seed)).tree()[1]))
        async with build_supervisor(tree.supervisor, tree.folder, idle) as supervisor:
            started = [(child.name, child.state) for child in supervisor.status().children]
        assert started == [(child.name, "running") for child in tree.supervisor.children]


@pytest.mark.parametrize(
    ("actor", "kwargs", "words"),
    [
        ("my_ap:Counter", "", r'actor: there is no module "my_ap".*Did you mean "my_app"'),
        ("my_app.py:Counter", "", 'Leave out ".py"'),
        ("json.decodr:A", "", 'Did you mean "json.decoder"'),
        ("my_app:counter", "", 'has no "counter". Did you mean "Counter"'),
        ("my_app:Xyz", "", "Its actors are: Abstract, Counter"),
        ("my_app:function", "", "is not a class derived from"),
        ("my_app:Abstract", "", "must define work"),
        ("actorcomm:Supervisor", "", "give the child children"),
        ("my_app:Counter", "strat = 1", r'kwargs.strat: .*Did you mean "start"'),
        ("my_app:Needy", "", "kwargs: .*missing.*'path'"),
        ("lacking:A", "", r"lacking.py, line 2: ModuleNotFoundError: .*not_there"),
        ("exiting:A", "", "SystemExit: 3"),
        ("garbled:A", "", r"SyntaxError.*garbled.py, line 1"),
        ("random:A", "", r"already in use. Rename .*random.py"),
    ],
)
def test_an_actor_that_cannot_be_built(read, tmp_path, actor, kwargs, words):
    sources = {"lacking": "\nimport not_there", "exiting": "raise SystemExit(3)", "garbled": "("}
    for name, source in (sources | {"random": ""}).items():
        (tmp_path / f"{name}.py").write_text(source)
    tree = read(ACTOR.replace("my_app:Counter", actor) + f"kwargs = {{ {kwargs} }}")
    with pytest.raises(InvalidArgument, match=words) as raised:
        build_children(tree.supervisor.children, tree.folder)
    assert str(raised.value).startswith(f'{tree.path}: supervisor.children[0] ("counter").')


def test_a_template_may_leave_arguments_out(read):
    tree = read('[[rank.children]]\nname = "p"\ntemplate.actor = "my_app:Needy"')
    (pool,) = build_children(tree.rank.children, tree.folder)
    assert pool.kwargs["template"].actor.__name__ == "Needy"


def test_the_nodes_options(read):
    options = node_options(read(VERSION_1))
    assert options.command == [sys.executable, "train.py", "--title", "run 1"]
    assert (options.ranks, options.restarts, options.devices) == (2, 5, ["cuda:0", "cpu"])
    assert (options.listen, options.join[0]) == (("127.0.0.1", 29500), ("127.0.0.1", 29400))
    assert (options.ports, options.advertise) == (range(29501, 29511), "127.0.0.1")
    assert (options.min_ranks, options.join_timeout, options.terms[:2]) == (4, 120, (True, 20))
    assert node_options(read("node.join = 'localhost'")).ranks == 0


def test_the_other_keys_of_version_1(read):
    tree = read((Path(__file__).parent / "version-1-more.toml").read_text())
    options = node_options(tree)
    assert (options.start_ranks, options.terms.restart_all) == (2, True)
    assert (options.metrics, options.log_format) == (("127.0.0.1", 9400), "json")
    assert Path(options.trace) == tree.folder / "trace.json"
    assert Path(options.log_dir) == tree.folder / "logs"


@pytest.mark.parametrize(
    "command", ["train.py", "python3 -u -X dev train.py", "python -m my_app", "-m json.tool"]
)
def test_python_is_the_nodes_own(read, command):
    words = [word for word in command.split() if not word.startswith("python")]
    assert node_options(read(RANKS + f"command = '{command}'")).command == [sys.executable, *words]


def test_a_program_beside_the_file(read, tmp_path):
    (tmp_path / "go.sh").touch(0o755)
    assert node_options(read(RANKS + "command = './go.sh'")).command == [str(tmp_path / "go.sh")]


def running(command):
    return RANKS + f"command = {json.dumps(command)}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("node.listen = 'a:b'", "node.listen: takes HOST or HOST:PORT.*'a:b'"),
        ("node.join = 'a,,b'", "node.join: takes HOST"),
        ("node = {listen = ':0', ports = '9-1'}", "node.ports: takes LOW-HIGH"),
        ("node.advertise = 'a'", "node.advertise: is for several nodes; add listen or join"),
        ("node.min_ranks = 3\n" + TRAINERS, "node.min_ranks: a min_ranks above ranks is for"),
        ("node.metrics = 'lab-0'\n" + TRAINERS, "node.metrics: takes PORT or HOST:PORT"),
        ("node.metrics = 9400", "node.metrics: is for a node whose tree has ranks"),
        ("node.trace = 't.json'", "node.trace: is for a node whose tree has ranks"),
        (TRAINERS.replace("2", "2000"), r"\).ranks: a node runs at most 1024"),
        (TRAINERS + "devices = '0,gpu'", r"\).devices: must be .*'gpu'"),
        (running("python trian.py"), r'\).command: there is no script.*mean "train.py"'),
        (running("pyhton train.py"), 'there is no program.*mean "python"'),
        (running("python -m my_ap"), 'there is no module.*mean "my_app"'),
        (running("python"), "names no script"),
        (running("sh go.sh"), 'there is no script "go.sh"'),
        (running("./tree.toml"), "is not executable"),
        (running("A=1 python train.py"), "the key env"),
        (running(["python train.py"]), "each word is an item"),
        (running("x" * 5000), "there is no program"),
    ],
    ids=lambda text: text[-30:],
)
def test_options_that_a_node_would_refuse(read, text, words):
    with pytest.raises(InvalidArgument, match=rf"tree.toml: .*{words}"):
        node_options(read(text))
