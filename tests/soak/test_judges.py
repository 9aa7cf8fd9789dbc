"""The soak's judges find what is planted."""

import pytest

from tests.soak import checker, history
from tests.soak.gauges import Trend

ALL, LEFT = [0, 1, 2], [0, 1]


def step(who, number, members, state, *, raises_from=6):
    outcomes = [[members, 7] if place < raises_from else None for place in range(6)]
    fields = {"step": number, "members": members, "state": state, "outcomes": {"job": outcomes}}
    return {"event": "step", "who": who, "at": number, **fields}


@pytest.fixture
def records():
    """Rank c is cut off in step 1, with a last result that the others discard."""
    return [
        *({"event": "start", "who": who, "host": host} for host, who in enumerate("abc")),
        *(step(who, 0, ALL, 100) for who in "abc"),
        {"event": "calm", "step": 0},
        {"event": "fault", "kind": "partition", "ranks": [], "hosts": [2]},
        *(step(who, 1, ALL, 101, raises_from=2) for who in "ab"),
        step("c", 1, ALL, 101, raises_from=3),
        {"event": "end", "who": "c", "how": "NoQuorum"},
        *(step(who, 2, LEFT, 101) for who in "ab"),
        {"event": "calm", "step": 2},
        *({"event": "end", "who": who, "how": "done"} for who in "ab"),
    ]


def test_a_right_history_passes(records):
    assert checker.complaints(records, stall_limit_s=2) == []


@pytest.mark.parametrize(
    ("place", "planted", "complaint"),
    [
        (9, step("b", 1, ALL, 101, raises_from=3), "in step 1, b has"),
        (10, step("c", 1, ALL, 101, raises_from=4), "c went on past a discarded result"),
        (11, step("c", 2, [2], 101), "in step 1, c has"),
        (13, step("b", 2, LEFT, 102), "step 2 began from different states"),
        (13, step("b", 2, LEFT, 102), "the state of b does not follow from step 1"),
        (13, step("b", 2, LEFT, 101) | {"members": ALL}, "differ about its members"),
        (9, {"event": "actor"}, "b went from step 0 to 2"),
        (7, {"event": "fault", "kind": "pause", "ranks": [], "hosts": []}, "c was lost by step 2"),
        (11, {"event": "wrong", "who": "c", "what": "a sum is wrong"}, "on c, a sum is wrong"),
        (11, {"event": "end", "who": "c", "how": "Mismatch"}, "c ended in Mismatch"),
        (16, {"event": "actor"}, "b did not finish"),
        (12, step("a", 2, LEFT, 101) | {"at": 9}, "no step committed for 9.0 s after partition"),
    ],
)
def test_a_planted_wrong_is_found(records, place, planted, complaint):
    records[place] = planted
    assert complaint in "\n".join(checker.complaints(records, stall_limit_s=2))


def test_a_torn_line_costs_only_itself(tmp_path):
    reader = history.Reader(tmp_path)
    (tmp_path / history.FILE).write_text('\n{"event": "st')
    assert list(reader.news()) == []
    history.append(tmp_path, "calm", step=3)
    assert [record["step"] for record in reader.news()] == [3]


def test_a_slow_leak_is_told_from_noise_and_from_a_warm_up():
    noise = [30 * (sample > 5) + sample % 7 for sample in range(100)]
    leak = [value + sample // 5 for sample, value in enumerate(noise)]
    assert Trend.of("node", "descriptors", noise).is_flat
    assert not Trend.of("node", "descriptors", leak).is_flat
