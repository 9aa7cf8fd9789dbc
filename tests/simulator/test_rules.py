"""Without any one of the protocols' rules, some schedule breaks a promise."""

import pytest

from tests.simulator import mutation
from tests.simulator.rules import RULES, find_seed, player
from tests.simulator.scenarios import SCENARIOS


@pytest.mark.parametrize("name", RULES)
def test_a_promise_breaks_without(name):
    seed = find_seed(rule := RULES[name])
    assert seed is not None
    player(rule)(seed)  # With the rule, the same schedule keeps them all.


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_keeps_the_promises(name):
    for seed in range(6):
        SCENARIOS[name](seed)


def test_a_mutation_of_code_that_has_changed_says_so(monkeypatch):
    with pytest.raises(LookupError, match="update this mutation"):
        mutation.apply(monkeypatch, [("protocol.membership:settle", "gone", "")])
