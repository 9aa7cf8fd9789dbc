"""What `actorcomm.ray` decides without a cluster."""

import importlib
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest

import actorcomm as ac
from actorcomm.ray.placement import demand_of, share_out, voters_needed

CPU, GPU = {"CPU": 1, "GPU": 0}, {"CPU": 1, "GPU": 1}
BIG, SMALL = {"CPU": 64, "GPU": 8}, {"CPU": 2}


@pytest.mark.parametrize(
    ("n", "per_rank", "machines", "limit", "expected"),
    [
        (1, CPU, [BIG, BIG], None, [(1, "0")]),
        (5, GPU, [SMALL, BIG, BIG, BIG], None, [(3, "1"), (2, "2")]),
        (8, GPU, [BIG, BIG], 8, [(8, "0")]),
        (6, GPU, [BIG, BIG, BIG, BIG], 2, [(2, "0"), (2, "1"), (2, "2")]),
        (10, CPU, [SMALL, BIG], None, [(8, "1"), (2, "0")]),
        (19, GPU, [BIG, SMALL], None, [(8, "0"), (8, None), (3, None)]),
        (2, GPU, [SMALL], None, [(1, None), (1, None)]),
        (8, GPU, [], 4, [(4, None), (4, None)]),
        (4, {"CPU": 0.1}, [{"CPU": 0.3}], None, [(3, "0"), (1, None)]),
        (3, {"CPU": 0}, [{}], None, [(3, "0")]),
    ],
)
def test_ranks_are_shared_out(n, per_rank, machines, limit, expected):
    named = {str(number): resources for number, resources in enumerate(machines)}
    assert share_out(n, per_rank, named, limit) == expected


def test_a_demand_above_one_is_whole():
    assert demand_of(3, {"CPU": 0.25, "GPU": 0.5, "disk": 0}) == {"CPU": 0.75, "GPU": 2}


def test_the_voters_make_a_quorum_without_any_one_machine():
    for machines in itertools.product("abc", repeat=5):
        votes = len(machines) + voters_needed(machines)
        assert all(2 * (votes - machines.count(lost)) >= votes for lost in "abc")
    assert voters_needed("") == voters_needed("a") == voters_needed("aab") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_rank": 2}, "gpus_per_rank is at most 1"),
        ({"cpus_per_rank": -1}, "cpus_per_rank must be a number"),
        ({"cpus_per_rank": float("inf")}, "must be finite"),
        ({"resources_per_rank": {"GPU": 1}}, "is for custom resources"),
        ({"ranks_per_node": 0}, "ranks_per_node must be a whole number"),
        ({"join_timeout": 0}, "join_timeout must be a number"),
        ({"num_gpus": 1}, r"no option of ray\.run"),
        ({}, r"call ray\.init\(\) first"),
    ],
)
def test_a_bad_call_is_refused(monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    with pytest.raises(ac.InvalidArgument, match=message):
        ac.ray.run(lambda comm: None, 2, **options)


def test_a_ray_without_its_private_option_places_nodes_itself(monkeypatch, capfd):
    strategies = SimpleNamespace(NodeAffinitySchedulingStrategy=lambda node_id, soft: None)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="9.0"))
    monkeypatch.setitem(sys.modules, "ray.util.scheduling_strategies", strategies)
    for name in "actorcomm.ray.fleet", "actorcomm.ray.keeper":  # They must not keep that Ray.
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    assert importlib.import_module("actorcomm.ray.fleet")._strategy_for("machine") == "SPREAD"
    assert "Ray 9.0 cannot just prefer a machine" in capfd.readouterr().err


def test_ray_is_imported_only_by_the_call_which_names_the_extra():
    code = (
        "import sys, actorcomm.ray; assert 'ray' not in sys.modules; sys.modules['ray'] = None; "
        "actorcomm.ray.run(lambda comm: None, 2)"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Unavailable: actorcomm.ray needs Ray, and it is not installed" in errors
    assert "pip install '.[ray]'" in errors
